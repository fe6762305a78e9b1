package config

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/url"
	"os"
	"strconv"
	"strings"

	"github.com/spf13/pflag"
	"k8s.io/kube-proxy/config/v1alpha1"
	netutils "k8s.io/utils/net"
	"sigs.k8s.io/yaml"
)

// modeVariable lets one node try another mode while all share a ConfigMap.
const modeVariable = "SLUICE_PROXY_MODE"

// autoKeyword is the value of modeVariable that selects Auto. kube-proxy would reject it in a file or flag.
const autoKeyword Mode = "auto"

// NoEffect is the message that names a setting which Sluice accepts and does not use.
const NoEffect = "This setting has no effect here"

// loader gathers the settings from their sources, and all that is wrong with them.
type loader struct {
	*document
	settings  settings
	names     map[*setting]string // as the operator wrote them
	namedMode Mode                // from the file or the flag, before modeVariable applies
	notices   []Notice
	errs      []error
}

// Load applies kube-proxy's precedence to the parsed flags, the file that they
// name and the environment. Its error names every invalid setting.
func (f *Flags) Load() (*Config, error) {
	l := &loader{document: new(document), names: map[*setting]string{}}
	l.settings = l.listSettings()
	var file File
	source := "flags"
	if f.file == "" {
		l.applyFlags(f)
	} else {
		var err error
		file, err = l.applyFile(f)
		if err != nil {
			return nil, err
		}
		source = "settings in " + f.file
	}
	l.checkFlags(f)

	cfg := l.resolve()
	f.own.apply(l, cfg)
	f.trial.apply(l, f, cfg)
	cfg.Client.Servers = l.resolveAPIServers(f)
	if len(l.errs) > 0 {
		return nil, fmt.Errorf("invalid %s:\n%w", source, errors.Join(l.errs...))
	}
	cfg.Manifests, cfg.Client.Master, cfg.File, cfg.Notices = f.manifests, f.master, file, l.notices
	cfg.FlagValues = map[string]string{}
	f.set.VisitAll(func(flag *pflag.Flag) { cfg.FlagValues[flag.Name] = flag.Value.String() })
	if master, err := url.Parse(f.master); err == nil {
		cfg.FlagValues["master"] = master.Redacted()
	}
	return cfg, l.renderEffectiveSettings(cfg)
}

// checkFlags names the flags without a field that were given without effect.
func (l *loader) checkFlags(f *Flags) {
	overruled := func(address string, port uint16) bool {
		return f.file != "" || address != "" && !strings.HasSuffix(address, fmt.Sprint(":", port))
	}
	unused := map[string]bool{
		"boot-id-file": true, "machine-id-file": true,
		"healthz-port": overruled(l.HealthzBindAddress, f.healthzPort),
		"metrics-port": overruled(l.MetricsBindAddress, f.metricsPort),
		"master":       f.manifests != "",
		apiServersFlag: f.manifests != "",
	}
	f.set.Visit(func(flag *pflag.Flag) {
		if unused[flag.Name] && flag.Value.String() != flag.DefValue {
			l.addNotice(slog.LevelInfo, NoEffect, "--"+flag.Name)
		}
	})
	if f.manifests != "" && l.ClientConnection.Kubeconfig != "" {
		l.addNotice(slog.LevelInfo, NoEffect, l.names[l.settings.findByTarget(&l.ClientConnection.Kubeconfig)])
	}
}

func (l *loader) applyFlags(f *Flags) {
	for i, s := range l.settings {
		s.getValue().Set(f.settings[i].getValue())
		l.names[s] = "--" + s.flag
	}
	l.HealthzBindAddress = withPort(l.HealthzBindAddress, f.healthzPort)
	l.MetricsBindAddress = withPort(l.MetricsBindAddress, f.metricsPort)
	override := getModeOverride()
	if override == NFTables || Mode(l.Mode) == NFTables && (override == "" || override == autoKeyword) { // it has no flags of its own
		l.moveSetting(&l.IPTables.SyncPeriod, &l.NFTables.SyncPeriod)
		l.moveSetting(&l.IPTables.MinSyncPeriod, &l.NFTables.MinSyncPeriod)
		l.moveSetting(&l.IPTables.MasqueradeAll, &l.NFTables.MasqueradeAll)
	}
	l.applyEnvironment()
}

// moveSetting hands one setting's value and name to another.
func (l *loader) moveSetting(from, to any) {
	source, target := l.settings.findByTarget(from), l.settings.findByTarget(to)
	target.getValue().Set(source.getValue())
	l.names[target] = l.names[source]
	source.reset()
}

func (l *loader) applyFile(f *Flags) (File, error) {
	file, err := readFile(f.file)
	if err != nil {
		return File{}, fmt.Errorf("--config: %w", err)
	}
	fields, err := l.findConfiguration(file.content)
	if err != nil {
		return File{}, fmt.Errorf("%s: %w", f.file, err)
	}
	l.decode("", fields)
	if l.UDPIdleTimeout.Duration != 0 {
		// Old generated files have 250ms, which kube-proxy ignores and which would drop slow DNS replies.
		l.addNotice(slog.LevelInfo, NoEffect, "udpIdleTimeout")
		l.UDPIdleTimeout.Duration = 0
	}
	l.setDefaultListeners()
	for i, s := range l.settings {
		l.names[s] = s.field
		if s.isZero() && !s.keepsZero {
			s.reset()
		}
		flagged := f.settings[i]
		switch {
		case !f.set.Changed(s.flag) || flagged.getValue().Interface() == "":
		case s.overrides:
			s.getValue().Set(flagged.getValue())
			l.names[s] = "--" + s.flag
		default:
			l.addNotice(slog.LevelWarn, "Ignoring a flag, because --config replaces it", "--"+s.flag)
		}
	}
	l.applyEnvironment()
	return file, nil
}

// setDefaultListeners completes a file's listen addresses, whose defaults follow the family of bindAddress.
func (l *loader) setDefaultListeners() {
	if netutils.IsIPv6String(l.BindAddress) {
		l.HealthzBindAddress = cmp.Or(l.HealthzBindAddress, "::")
		l.MetricsBindAddress = cmp.Or(l.MetricsBindAddress, "::1")
	}
	l.HealthzBindAddress = withPort(l.HealthzBindAddress, healthzPort)
	l.MetricsBindAddress = withPort(l.MetricsBindAddress, metricsPort)
}

// withPort adds port to an address that is a bare IP. Port 0 turns the listener off.
func withPort(address string, port uint16) string {
	if port == 0 {
		return ""
	}
	if netutils.ParseIPSloppy(address) == nil {
		return address
	}
	return net.JoinHostPort(address, strconv.Itoa(int(port)))
}

func getModeOverride() Mode { return Mode(strings.TrimSpace(os.Getenv(modeVariable))) }

func (l *loader) applyEnvironment() {
	l.namedMode = Mode(l.Mode)
	override := getModeOverride()
	if override == "" {
		return
	}
	if override == autoKeyword {
		override = Auto
		l.keepNamedModeSettings()
	}
	l.Mode = v1alpha1.ProxyMode(override)
	l.names[l.settings.findByTarget(&l.Mode)] = modeVariable
}

// keepNamedModeSettings rewrites the settings so that Auto masquerades and exposes what namedMode did.
// IPVS mode reads the masquerade settings from the same section as Auto.
func (l *loader) keepNamedModeSettings() {
	switch l.namedMode {
	case NFTables:
		l.moveSetting(&l.NFTables.SyncPeriod, &l.IPTables.SyncPeriod)
		l.moveSetting(&l.NFTables.MinSyncPeriod, &l.IPTables.MinSyncPeriod)
		l.moveSetting(&l.NFTables.MasqueradeAll, &l.IPTables.MasqueradeAll)
		l.moveSetting(&l.NFTables.MasqueradeBit, &l.IPTables.MasqueradeBit)
		l.IPTables.LocalhostNodePorts = new(false)
		if len(l.NodePortAddresses) == 0 {
			l.NodePortAddresses = []string{primaryKeyword}
		}
	case IPVS:
		if scheduler := l.IPVS.Scheduler; scheduler != "" && scheduler != "rr" {
			l.addNotice(slog.LevelWarn, modeVariable+"=auto selects backends at random and ignores the IPVS scheduler",
				l.names[l.settings.findByTarget(&l.IPVS.Scheduler)])
		}
	}
}

// renderEffectiveSettings renders the effective settings for /configz and --write-config-to.
// Like kube-proxy, it leaves out the sync periods of the other modes.
func (l *loader) renderEffectiveSettings(cfg *Config) (err error) {
	l.Kind, l.APIVersion = kind, apiVersion
	for _, mode := range []Mode{IPTables, NFTables, IPVS} {
		if other := l.getSection(mode); other.sync != l.getSection(cfg.Mode).sync {
			other.sync.Duration, other.minSync.Duration = 0, 0
		}
	}
	cfg.Configz, err = json.Marshal(map[string]*document{v1alpha1.GroupName: l.document})
	if err != nil {
		return err
	}
	cfg.YAML, err = yaml.Marshal(l.document)
	return err
}

// addError records an error against the setting that target points to.
func (l *loader) addError(target any, err error) {
	if err != nil {
		l.addNamedError(l.names[l.settings.findByTarget(target)], err)
	}
}

func (l *loader) addNamedError(name string, err error) {
	l.errs = append(l.errs, fmt.Errorf("  %s: %w", name, err))
}

func (l *loader) addNotice(level slog.Level, message, setting string) {
	l.notices = append(l.notices, Notice{level, message, setting})
}
