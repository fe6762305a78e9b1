package registry

import (
	"fmt"
	"slices"

	"sluice/internal/config"
)

// kernelVersion is the first two numbers of a Linux release.
type kernelVersion struct{ major, minor int }

func (v kernelVersion) String() string { return fmt.Sprint(v.major, ".", v.minor) }

// listAutoModes returns the modes to try when none is set, and why it omits any. An older kernel may pass
// a mode's probe and still have bugs that no probe finds, so there the mode runs only if it is named.
func listAutoModes() (modes []config.Mode, omitted error) {
	modes = slices.DeleteFunc(slices.Clone(autoModes), func(mode config.Mode) bool {
		minimum := GetSpec(mode).minKernel
		release, isOlder := compareKernel(minimum)
		if isOlder {
			omitted = fmt.Errorf("mode %s needs Linux %s or later, and this is %s", mode, minimum, release)
		}
		return isOlder
	})
	return modes, omitted
}
