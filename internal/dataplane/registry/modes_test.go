package registry

import (
	"testing"

	"sluice/internal/config"
)

func TestModesDeclareFeatures(t *testing.T) {
	for _, plane := range Modes(&config.Config{}, func() {}) {
		features := plane.GetFeatures()
		if features.Inspector == nil {
			t.Errorf("mode %s declares no Inspector", plane.Name)
		}
		if offline := GetCapabilities(config.Mode(plane.Name)); offline != features.Capabilities {
			t.Errorf("GetCapabilities(%s) = %+v, expected %+v", plane.Name, offline, features.Capabilities)
		}
	}
}
