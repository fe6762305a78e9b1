//go:build linux

package nft

import (
	"errors"
	"fmt"
	"syscall"

	"golang.org/x/sys/unix"

	"sluice/internal/linux/nfnetlink"
)

// ListTables returns the tables of all families. On a kernel without nftables there are none.
func (c *Conn) ListTables() (tables []Table, _ error) {
	err := c.socket.Dump(Table{}.message(unix.NFT_MSG_GETTABLE, nil), func(m nfnetlink.Message) {
		tables = append(tables, Table{Family: Family(m.Family), Name: m.Attrs.Get(attrTable).AsText()})
	})
	if err != nil && !lacksNFTables(err) {
		return nil, fmt.Errorf("listing nftables tables: %w", err)
	}
	return tables, nil
}

func lacksNFTables(err error) bool {
	return errors.Is(err, syscall.EINVAL) || errors.Is(err, syscall.EOPNOTSUPP) || errors.Is(err, syscall.EPROTONOSUPPORT)
}
