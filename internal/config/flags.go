package config

import (
	"fmt"

	"github.com/spf13/pflag"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	cliflag "k8s.io/component-base/cli/flag"
	logsapi "k8s.io/component-base/logs/api/v1"
	"k8s.io/kube-proxy/config/v1alpha1"
)

// Flags is the command line's part of the settings.
type Flags struct {
	set      *pflag.FlagSet
	document document
	settings settings // of document

	file, master, manifests  string
	healthzPort, metricsPort uint16
	apiServers               []string
	own                      ownFlags
	trial                    trialFlags
}

// AddFlags defines every setting's flag in set. Once set is parsed, call Load.
func AddFlags(set *pflag.FlagSet) *Flags {
	f := &Flags{set: set}
	set.SetNormalizeFunc(cliflag.WordSepNormalizeFunc)
	f.settings = f.document.listSettings()
	for _, s := range f.settings {
		s.reset()
		if s.flag != "" {
			s.addFlag(set)
		}
	}
	set.StringVar(&f.file, "config", "",
		"A KubeProxyConfiguration file. It replaces the flags that have a field in it, but for --hostname-override and the logging flags.")
	set.StringVar(&f.master, "master", "", "The API server's URL, in place of the kubeconfig's.")
	set.StringVar(&f.manifests, "manifests", "", "A file or directory of Services and EndpointSlices to serve and watch, in place of an API server.")
	set.StringSliceVar(&f.apiServers, apiServersFlag, nil,
		"The API servers, each as HOST:PORT, in place of the kubeconfig's or the service account's. The agent fails over between them.")
	f.own.add(set)
	f.trial.add(set)
	set.Uint16Var(&f.healthzPort, "healthz-port", healthzPort, "The port for a --healthz-bind-address that has none. 0 turns the server off.")
	set.Uint16Var(&f.metricsPort, "metrics-port", metricsPort, "The port for a --metrics-bind-address that has none. 0 turns the server off.")
	set.String("boot-id-file", "/proc/sys/kernel/random/boot_id", "Without effect, as in kube-proxy.")
	set.String("machine-id-file", "/etc/machine-id,/var/lib/dbus/machine-id", "Without effect, as in kube-proxy.")
	return f
}

// addFlag binds a flag to the setting, whose present value is the flag's default.
func (s *setting) addFlag(set *pflag.FlagSet) {
	switch target := s.target.(type) {
	case *string:
		bind(s, set.StringVar, target)
	case *v1alpha1.ProxyMode:
		bind(s, set.StringVar, (*string)(target))
	case *v1alpha1.LocalMode:
		bind(s, set.StringVar, (*string)(target))
	case *[]string:
		bind(s, set.StringSliceVar, target)
	case *bool:
		bind(s, set.BoolVar, target)
	case **bool:
		bind(s, set.BoolVar, *target)
	case *int32:
		bind(s, set.Int32Var, target)
	case **int32:
		bind(s, set.Int32Var, *target)
	case *float32:
		bind(s, set.Float32Var, target)
	case *metav1.Duration:
		bind(s, set.DurationVar, &target.Duration)
	case **metav1.Duration:
		bind(s, set.DurationVar, &(*target).Duration)
	case *logsapi.TimeOrMetaDuration:
		bind(s, set.DurationVar, &target.Duration.Duration)
	case *logsapi.VerbosityLevel:
		set.VarP(logsapi.VerbosityLevelPflag(target), s.flag, "v", s.usage)
	case *logsapi.VModuleConfiguration:
		set.Var(logsapi.VModuleConfigurationPflag(target), s.flag, s.usage)
	case *map[string]bool:
		set.Var(cliflag.NewMapStringBool(target), s.flag, s.usage)
	case pflag.Value:
		set.Var(target, s.flag, s.usage)
	default:
		panic(fmt.Sprintf("no kind of flag for %s, a %T", s.field, target))
	}
}

func bind[T any](s *setting, add func(target *T, name string, value T, usage string), target *T) {
	add(target, s.flag, *target, s.usage)
}
