//go:build !linux

package nodeaddress

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"time"

	"sluice/internal/model"
)

const pollEvery = 2 * time.Second

// Run sends the addresses, and again whenever they change, until ctx ends.
func (*Watcher) Run(ctx context.Context, send func(model.Update)) error {
	var sent *model.Host
	for {
		host, err := read()
		if err != nil {
			return fmt.Errorf("reading the node's addresses: %w", err)
		}
		if sent == nil || !slices.Equal(sent.Addrs, host.Addrs) {
			sent = host
			send(model.Update{Host: host})
		}
		select {
		case <-ctx.Done():
			return nil
		case <-time.After(pollEvery):
		}
	}
}

func read() (*model.Host, error) {
	found, err := net.InterfaceAddrs()
	host := &model.Host{}
	for _, addr := range found {
		if prefix, err := netip.ParsePrefix(addr.String()); err == nil {
			host.Addrs = append(host.Addrs, prefix.Addr())
		}
	}
	slices.SortFunc(host.Addrs, netip.Addr.Compare)
	return host, err
}
