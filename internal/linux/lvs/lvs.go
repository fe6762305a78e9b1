//go:build linux

// Package lvs manages the kernel's IPVS virtual servers, and the interface and the
// routes that make their addresses local. The IPVS data plane and the migration from kube-proxy share it.
package lvs

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/netip"
	"os"
	"time"

	"github.com/cloudflare/ipvs"
	"golang.org/x/sys/unix"

	"sluice/internal/netutil"
)

// Loaded reports whether the kernel has IPVS now. Unlike a request, it loads no module.
func Loaded() bool {
	_, err := os.Stat("/proc/thread-self/net/ip_vs")
	return err == nil
}

// Server returns what identifies the virtual server at a key.
func Server(key netutil.Key) ipvs.Service {
	return ipvs.Service{Family: getAddressFamily(key.Addr), Address: key.Addr, Port: key.Port, Protocol: ipvs.Protocol(key.Protocol)}
}

// KeyOf is the inverse of Server. It is the zero key for a server that is identified by a firewall mark.
func KeyOf(server ipvs.Service) netutil.Key {
	return netutil.Key{Addr: server.Address, Port: server.Port, Protocol: netutil.Protocol(server.Protocol)}
}

// Backend returns a real server that is reached by address translation.
func Backend(addr netip.AddrPort, weight uint32) ipvs.Destination {
	return ipvs.Destination{Family: getAddressFamily(addr.Addr()), Address: addr.Addr(), Port: addr.Port(), FwdMethod: ipvs.Masquerade, Weight: weight}
}

// AddrOf is the inverse of Backend.
func AddrOf(backend ipvs.Destination) netip.AddrPort {
	return netip.AddrPortFrom(backend.Address, backend.Port)
}

// Busy reports whether a backend has connections. Half-closed ones count as inactive, and may still carry data.
func Busy(backend ipvs.DestinationExtended) bool {
	return backend.ActiveConnections+backend.InactiveConnections > 0
}

func getAddressFamily(addr netip.Addr) ipvs.AddressFamily {
	return [...]ipvs.AddressFamily{netutil.IPv4: ipvs.INET, netutil.IPv6: ipvs.INET6}[netutil.GetIPFamily(addr)]
}

// requestTimeout limits one request, which may be several dumps of all virtual servers. Tests shorten it.
var requestTimeout = 2 * time.Minute

// Conn holds persistent sockets, for one goroutine. The zero Conn is ready, and opens them on first use.
type Conn struct {
	client  ipvs.Client
	batcher *batcher
}

// Close closes those that are open.
func (c *Conn) Close() error {
	err := c.batcher.close()
	if closer, isOpen := c.client.(io.Closer); isOpen {
		err = errors.Join(err, closer.Close())
	}
	*c = Conn{}
	return err
}

func (c *Conn) do(request func(ipvs.Client) error) error {
	if c.client == nil {
		client, err := ipvs.New()
		if err != nil {
			return err
		}
		c.client = client
	}
	// The library offers no deadline, but closing its socket ends a wait for a reply.
	closer := c.client.(io.Closer)
	timer := time.AfterFunc(requestTimeout, func() { _ = closer.Close() })
	err := request(c.client)
	if !timer.Stop() {
		c.client = nil
		return fmt.Errorf("no reply from IPVS within %v: %w", requestTimeout, os.ErrDeadlineExceeded)
	}
	return err
}

// ignoreEmptyList ignores fs.ErrNotExist, which the library returns for an empty list.
func ignoreEmptyList(err error) error {
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}

// Servers lists all virtual servers, each once.
func (c *Conn) Servers() (servers []ipvs.ServiceExtended, _ error) {
	err := c.do(func(k ipvs.Client) (err error) {
		servers, err = listUntilStable(k.Services)
		return err
	})
	return servers, err
}

// listUntilStable lists until it finds nothing new. The kernel keeps its position in a list by a count of all
// namespaces' servers, so it misses or repeats one when another namespace has a change.
func listUntilStable(list func() ([]ipvs.ServiceExtended, error)) (all []ipvs.ServiceExtended, _ error) {
	type identity struct {
		key    netutil.Key
		family ipvs.AddressFamily
		mark   uint32
	}
	const maxLists = 5 // servers may be coming all the time
	seen := map[identity]bool{}
	for range maxLists {
		servers, err := list()
		if err = ignoreEmptyList(err); err != nil {
			return nil, err
		}
		before := len(all)
		for _, server := range servers {
			if id := (identity{KeyOf(server.Service), server.Family, server.FWMark}); !seen[id] {
				seen[id], all = true, append(all, server)
			}
		}
		if len(all) == before {
			break
		}
	}
	return all, nil
}

// Server returns the settings of the virtual server at a key.
func (c *Conn) Server(key netutil.Key) (server ipvs.Service, exists bool, _ error) {
	err := c.do(func(k ipvs.Client) error {
		found, err := k.Service(Server(key))
		server, exists = found.Service, err == nil
		if errors.Is(err, unix.ESRCH) {
			return nil
		}
		return err
	})
	return server, exists, err
}

// Backends lists a virtual server's real servers.
func (c *Conn) Backends(server ipvs.Service) (backends []ipvs.DestinationExtended, _ error) {
	err := c.do(func(k ipvs.Client) (err error) {
		backends, err = k.Destinations(server)
		return ignoreEmptyList(err)
	})
	return backends, err
}

// Timeouts returns the connection timeouts.
func (c *Conn) Timeouts() (timeouts ipvs.Config, _ error) {
	err := c.do(func(k ipvs.Client) (err error) {
		timeouts, err = k.Config()
		return err
	})
	return timeouts, err
}

// SetTimeouts sets those that are not 0.
func (c *Conn) SetTimeouts(timeouts ipvs.Config) error {
	return c.do(func(k ipvs.Client) error { return k.SetConfig(timeouts) })
}

// AddServer creates a virtual server.
func (c *Conn) AddServer(server ipvs.Service) error {
	return c.do(func(k ipvs.Client) error { return k.CreateService(server) })
}

// SetServer changes a virtual server's settings.
func (c *Conn) SetServer(server ipvs.Service) error {
	return c.do(func(k ipvs.Client) error { return k.UpdateService(server) })
}

// DeleteServer removes a virtual server, and cuts its connections.
func (c *Conn) DeleteServer(server ipvs.Service) error {
	return c.do(func(k ipvs.Client) error { return k.RemoveService(server) })
}

// SetBackend changes a real server's settings.
func (c *Conn) SetBackend(server ipvs.Service, backend ipvs.Destination) error {
	return c.do(func(k ipvs.Client) error { return k.UpdateDestination(server, backend) })
}

// DeleteBackend removes a real server, and cuts its connections.
func (c *Conn) DeleteBackend(server ipvs.Service, backend ipvs.Destination) error {
	return c.do(func(k ipvs.Client) error { return k.RemoveDestination(server, backend) })
}
