package config

import (
	"errors"
	"fmt"
	"net/netip"
	"runtime"
	"slices"
	"strings"

	"github.com/spf13/pflag"
	"k8s.io/apimachinery/pkg/util/validation"
)

const (
	dryRunFlag    = "dry-run"
	proxyNameFlag = "service-proxy-name"
)

// trialFlags run Sluice beside the proxy that owns the node.
type trialFlags struct {
	dryRun    bool
	proxyName string
}

func (t *trialFlags) add(set *pflag.FlagSet) {
	set.BoolVar(&t.dryRun, dryRunFlag, false,
		"Run beside kube-proxy, change nothing, and compare the plan with the node's new connections. sluice compare shows the result.")
	set.StringVar(&t.proxyName, proxyNameFlag, "",
		"Run beside kube-proxy, and serve only the Services whose label service.kubernetes.io/service-proxy-name has this value.")
}

func (t *trialFlags) apply(l *loader, f *Flags, cfg *Config) {
	cfg.DryRun, cfg.ProxyName = t.dryRun, t.proxyName
	name := "--" + proxyNameFlag
	if problems := validation.IsValidLabelValue(t.proxyName); len(problems) > 0 {
		l.addNamedError(name, fmt.Errorf("%q is not a label value: %s", t.proxyName, strings.Join(problems, "; ")))
	}
	if t.proxyName == "" && f.set.Changed(proxyNameFlag) { // an unset variable must not turn a trial into a take-over
		l.addNamedError(name, errors.New("it is empty; omit the flag to replace kube-proxy"))
	}
	if cfg.OwnsNode() {
		return
	}
	if t.dryRun {
		name = "--" + dryRunFlag
	}
	if t.dryRun && t.proxyName != "" {
		l.addNamedError(name, errors.New("it excludes --"+proxyNameFlag+", since kube-proxy makes no connections for those Services"))
	}
	if runtime.GOOS != "linux" {
		l.addNamedError(name, errors.New("it requires Linux"))
	}
	// The addresses of the file and the defaults are kube-proxy's.
	reservedPorts := []uint16{healthzPort, metricsPort}
	if f.file != "" {
		reservedPorts = append(reservedPorts, cfg.Policy.ProxyPorts...)
	}
	cfg.HealthzAddress = l.resolveTrialListener(f.set, "healthz", f.healthzPort, reservedPorts)
	cfg.MetricsAddress = l.resolveTrialListener(f.set, "metrics", f.metricsPort, reservedPorts)
	cfg.Policy.ProxyPorts = slices.Concat(cfg.Policy.ProxyPorts, reservedPorts)
}

// resolveTrialListener returns the address that the flags of server name, or "" if none is given.
func (l *loader) resolveTrialListener(set *pflag.FlagSet, server string, port uint16, reservedPorts []uint16) string {
	addressFlag := set.Lookup(server + "-bind-address")
	text := addressFlag.Value.String()
	if !addressFlag.Changed {
		if !set.Changed(server + "-port") {
			return ""
		}
		text = netip.MustParseAddrPort(text).Addr().String()
	}
	l.notices = slices.DeleteFunc(l.notices, func(n Notice) bool { return strings.HasPrefix(n.Setting, "--"+server+"-") })
	text = withPort(text, port)
	if text == "" {
		return ""
	}
	address, err := parseAddrPort(text)
	if err == nil && slices.Contains(reservedPorts, address.Port()) {
		err = fmt.Errorf("port %d is kube-proxy's; beside kube-proxy, give another port or omit the flag", address.Port())
	}
	if err != nil {
		l.addNamedError("--"+addressFlag.Name, err)
	}
	return address.String()
}
