package registry

import (
	"errors"
	"os"

	"sluice/internal/config"
	"sluice/internal/linux/nft"
)

// Unprivileged reports whether Sluice relays as an ordinary user, who may neither read nor change the kernel's settings.
func Unprivileged(cfg *config.Config) bool {
	if !GetSpec(cfg.Mode).runsUnprivileged || cfg.Userspace.ListenOnly {
		return cfg.Userspace.ListenOnly
	}
	var conn nft.Conn
	defer conn.Close()
	_, err := conn.HasTable(nft.Table{Family: nft.IP, Name: "sluice"})
	return errors.Is(err, os.ErrPermission)
}
