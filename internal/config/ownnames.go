package config

import "github.com/spf13/pflag"

// IsOwnFlag reports whether name is a flag of AddFlags that kube-proxy lacks.
func IsOwnFlag(name string) bool {
	set := pflag.NewFlagSet("", pflag.ContinueOnError)
	new(ownFlags).add(set)
	new(trialFlags).add(set)
	return name == "manifests" || name == apiServersFlag || set.Lookup(name) != nil
}
