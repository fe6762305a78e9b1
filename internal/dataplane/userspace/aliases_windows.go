package userspace

import (
	"errors"
	"net"
	"net/netip"
	"os"

	"golang.org/x/sys/windows"
	"golang.org/x/sys/windows/registry"
)

const (
	errNoSuchAddress = windows.WSAEADDRNOTAVAIL

	// These two are those of kube-proxy's former userspace mode.
	interfaceVariable = "INTERFACE_TO_ADD_SERVICE_IP"
	defaultInterface  = "vEthernet (HNS Internal NIC)"
)

// SystemAliases adds addresses to the interface that the environment names, or else to the default one if it exists.
func SystemAliases() *Aliases {
	name := os.Getenv(interfaceVariable)
	if name == "" {
		if _, err := net.InterfaceByName(defaultInterface); err == nil {
			name = defaultInterface
		}
	}
	return &Aliases{Interface: name, Store: registryStore(`SOFTWARE\Sluice\Addresses`), Netsh: Netsh}
}

// registryStore is a key of the machine's registry, which only administrators can write. Each address is a value's name.
type registryStore string

func (l registryStore) Load() (map[netip.Addr]string, error) {
	owned := map[netip.Addr]string{}
	key, err := registry.OpenKey(registry.LOCAL_MACHINE, string(l), registry.QUERY_VALUE)
	if errors.Is(err, registry.ErrNotExist) {
		return owned, nil
	} else if err != nil {
		return nil, err
	}
	defer key.Close()
	names, err := key.ReadValueNames(0)
	for _, name := range names {
		addr, parseErr := netip.ParseAddr(name)
		if link, _, readErr := key.GetStringValue(name); parseErr == nil && readErr == nil {
			owned[addr] = link
		}
	}
	return owned, err
}

func (l registryStore) Record(addr netip.Addr, link string) error {
	return l.edit(func(key registry.Key) error { return key.SetStringValue(addr.String(), link) })
}

func (l registryStore) Erase(addr netip.Addr) error {
	err := l.edit(func(key registry.Key) error { return key.DeleteValue(addr.String()) })
	if errors.Is(err, registry.ErrNotExist) {
		return nil
	}
	return err
}

func (l registryStore) edit(change func(registry.Key) error) error {
	key, _, err := registry.CreateKey(registry.LOCAL_MACHINE, string(l), registry.SET_VALUE)
	if err != nil {
		return err
	}
	defer key.Close()
	return change(key)
}
