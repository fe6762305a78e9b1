package conntrack

import (
	"os"
	"strconv"
	"strings"
)

// ReadSysctl reads the sysctl net.netfilter.nf_conntrack_NAME. With an error it is 0.
func ReadSysctl(name string) (uint64, error) {
	text, err := os.ReadFile("/proc/sys/net/netfilter/nf_conntrack_" + name)
	if err != nil {
		return 0, err
	}
	return strconv.ParseUint(strings.TrimSpace(string(text)), 10, 32)
}
