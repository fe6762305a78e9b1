//go:build linux

package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"strings"

	"sluice/internal/admin/api"
	"sluice/internal/linux/testbed"
)

// standalone is one Sluice on manifests, in a testbed of its own.
type standalone struct {
	bed     *testbed.Testbed
	node    *testbed.Node
	proxy   testbed.Proxy
	process *testbed.Process
}

// forEachStandalone measures each proxy on a fresh node.
func forEachStandalone(names []string, measure func(s *standalone, column string) error) (failures error) {
	for _, name := range names {
		if err := withStandalone(name, measure); err != nil {
			failures = errors.Join(failures, fmt.Errorf("%s: %w", name, err))
		}
	}
	return failures
}

func withStandalone(name string, measure func(*standalone, string) error) (err error) {
	s := &standalone{}
	if s.proxy, err = parseProxy(name, ""); err != nil {
		return err
	}
	if s.bed, err = testbed.New(); err != nil {
		return err
	}
	defer s.bed.Close()
	if s.node, err = s.bed.AddNode("node", testbed.NodeOptions{}); err != nil {
		return err
	}
	if err := os.Mkdir(s.bed.Path("manifests"), 0o700); err != nil {
		return err
	}
	return measure(s, name)
}

func (s *standalone) writeManifest(file string, documents ...string) error {
	return errors.Join(os.WriteFile(s.bed.Path("draft"), []byte(strings.Join(documents, "\n")), 0o600),
		os.Rename(s.bed.Path("draft"), s.bed.Path(filepath.Join("manifests", file+".json"))))
}

func (s *standalone) start(args ...string) (err error) {
	s.process, err = s.node.StartProxy(s.proxy, append(args, "--manifests="+s.bed.Path("manifests"))...)
	return err
}

func (s *standalone) getStatus() (status api.Status, err error) {
	out, err := s.node.Run(s.proxy.Path, "status", "-o", "json")
	if err != nil {
		return status, errors.Join(s.process.Alive(), err)
	}
	err = json.Unmarshal([]byte(out), &status)
	return status, err
}

func serviceJSON(name, spec, status string) string {
	return fmt.Sprintf(`{"apiVersion":"v1","kind":"Service","metadata":{"name":%q},"spec":{%s},"status":{%s}}`, name, spec, status)
}

// sliceJSON gives each endpoint the fields that extra returns for its index.
func sliceJSON(name, service, ports string, addrs []netip.Addr, extra func(int) string) string {
	family, endpoints := testbed.IPv4, make([]string, len(addrs))
	for i, addr := range addrs {
		if endpoints[i] = fmt.Sprintf(`{"addresses":[%q]%s}`, addr, extra(i)); addr.Is6() {
			family = testbed.IPv6
		}
	}
	return fmt.Sprintf(`{"apiVersion":"discovery.k8s.io/v1","kind":"EndpointSlice","metadata":{"name":%q,"labels":{"kubernetes.io/service-name":%q}},`+
		`"addressType":%q,"ports":[%s],"endpoints":[%s]}`, name, service, family, ports, strings.Join(endpoints, ","))
}

func plainEndpoint(int) string { return "" }
