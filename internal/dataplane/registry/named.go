package registry

import (
	"errors"
	"fmt"
	"slices"

	"sluice/internal/config"
)

// leasePeriods is how many sync periods a named proxy's rules stay ahead of the others after its last drift check.
const leasePeriods = 3

// getTableSuffix keeps the nftables tables of each ProxyName apart. No label value has a slash.
func getTableSuffix(cfg *config.Config) string {
	if cfg.ProxyName == "" {
		return ""
	}
	return "/" + cfg.ProxyName
}

// filterCoexistingModes returns those of modes that can run beside the node's proxy. If there is
// none, the error includes omitted, the reason for which others were no candidates.
func filterCoexistingModes(modes []config.Mode, omitted error) ([]config.Mode, error) {
	coexisting := slices.DeleteFunc(slices.Clone(modes), func(mode config.Mode) bool { return !GetSpec(mode).coexists })
	if len(coexisting) > 0 {
		return coexisting, nil
	}
	remedy := "set SLUICE_PROXY_MODE=auto, or the mode nftables"
	if omitted != nil {
		remedy = "name the mode nftables to try it on this kernel"
	}
	return nil, errors.Join(omitted, fmt.Errorf("mode %s cannot run with --service-proxy-name, since it shares kernel state with the node's proxy; %s", modes[0], remedy))
}
