// Package ownership makes sure that one proxy at a time programs a node.
//
// Proxies in containers share only the network namespace, so both mechanisms read that:
// a Lock excludes other Sluice processes, and a Detector finds proxies that take no lock.
// Neither stores anything that outlives a process, and neither trusts an unprivileged one.
package ownership

// Proxies describes the live proxies that a Detector found.
type Proxies struct {
	Descriptions []string
	// SeesHostProcesses says that the process table covers the node and not only this
	// container, so that a proxy without a description is unlikely to exist.
	SeesHostProcesses bool
}
