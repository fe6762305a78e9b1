package config

import (
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/spf13/pflag"

	"sluice/internal/model"
	"sluice/internal/netutil"
)

// AdminSocketFlag names the socket, for the agent and for the commands that ask it.
const AdminSocketFlag = "admin-socket"

// ownFlags are settings that kube-proxy lacks. They have no field, so that it still accepts the file.
type ownFlags struct {
	adminSocket    string
	serviceMetrics uint16
	failover       bool
	externalIPs    []string
	annotations    []string
	socketLB       string
}

func (o *ownFlags) add(set *pflag.FlagSet) {
	set.StringVar(&o.adminSocket, AdminSocketFlag, DefaultAdminSocket(),
		"The Unix socket on which the agent answers status, get, explain, verify and top. Empty turns it off.")
	set.Uint16Var(&o.serviceMetrics, "service-metrics-limit", 500,
		"How many Services get metrics of their own; the rest are summed. 0 turns per-Service metrics off.")
	set.BoolVar(&o.failover, "failover", false,
		"Stop using backends that do not answer, before Kubernetes notices. A Service's annotation sluice/failover overrules it.")
	set.StringSliceVar(&o.externalIPs, "allowed-external-ips", nil,
		"The addresses and CIDRs in which Services may have externalIPs, or none. Unset allows all but the cluster's infrastructure; an entry within that is an exception.")
	set.StringSliceVar(&o.annotations, "allowed-annotations", []string{"all"},
		"The sluice/ annotations that have an effect, such as traffic-split,weight; or all, or none. Any other gets an event.")
	set.StringVar(&o.socketLB, "socket-lb", string(SocketLBAuto),
		"Whose TCP sockets ebpf mode translates as they connect: auto (those of pods without a sidecar or firewall), host (the node's), all (both) or off.")
}

func (o *ownFlags) apply(l *loader, cfg *Config) {
	cfg.AdminSocket, cfg.ServiceMetrics, cfg.Policy.Failover = o.adminSocket, int(o.serviceMetrics), o.failover
	cfg.Policy.AllowedAnnotations = o.parseAllowedAnnotations(l)
	cfg.SocketLB = SocketLB(o.socketLB)
	if !slices.Contains([]SocketLB{SocketLBAuto, SocketLBHost, SocketLBAll, SocketLBOff}, cfg.SocketLB) {
		l.addNamedError("--socket-lb", fmt.Errorf("%q is none of auto, host, all and off", o.socketLB))
	}
	if o.externalIPs == nil {
		return
	}
	cfg.Policy.ExternalIPs = []netip.Prefix{}
	if slices.Equal(o.externalIPs, []string{"none"}) {
		return
	}
	for _, text := range o.externalIPs {
		prefix, err := netutil.ParsePrefixSloppy(text)
		if addr, addrErr := netutil.ParseAddrSloppy(text); addrErr == nil {
			prefix = netip.PrefixFrom(addr, addr.BitLen())
		} else if err != nil {
			l.addNamedError("--allowed-external-ips", err)
		}
		cfg.Policy.ExternalIPs = append(cfg.Policy.ExternalIPs, prefix)
	}
}

// parseAllowedAnnotations returns nil for all. A name may lack its prefix.
func (o *ownFlags) parseAllowedAnnotations(l *loader) []string {
	if slices.Equal(o.annotations, []string{"all"}) {
		return nil
	}
	allowed := []string{}
	if slices.Equal(o.annotations, []string{"none"}) {
		return allowed
	}
	for _, text := range o.annotations {
		name := model.AnnotationPrefix + strings.TrimPrefix(strings.TrimSpace(text), model.AnnotationPrefix)
		if !slices.Contains(model.AnnotationNames, name) {
			l.addNamedError("--allowed-annotations", fmt.Errorf("%q is none of %s", text, strings.Join(model.AnnotationNames, ", ")))
		}
		allowed = append(allowed, name)
	}
	return allowed
}

// DefaultAdminSocket is in a directory that only the present user can write to.
func DefaultAdminSocket() string {
	if cache, err := os.UserCacheDir(); err == nil && os.Geteuid() != 0 {
		return filepath.Join(cache, "sluice", "admin.sock")
	}
	return "/run/sluice/admin.sock"
}
