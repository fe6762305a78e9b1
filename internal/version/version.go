// Package version identifies the running build of Sluice.
package version

import (
	"cmp"
	"runtime"
	"runtime/debug"
)

// The linker sets these in a release build.
var release, commit, commitDate string

// Info describes the build.
type Info struct {
	GitVersion string
	GitCommit  string
	CommitDate string
	GoVersion  string
	Platform   string
}

// Get returns the release's version, or else the one that Go derived from the checkout.
func Get() Info {
	info := Info{
		GitVersion: release, GitCommit: commit, CommitDate: commitDate,
		GoVersion: runtime.Version(), Platform: runtime.GOOS + "/" + runtime.GOARCH,
	}
	if build, ok := debug.ReadBuildInfo(); ok {
		info.GitVersion = cmp.Or(release, build.Main.Version)
		for _, setting := range build.Settings {
			switch setting.Key {
			case "vcs.revision":
				info.GitCommit = setting.Value
			case "vcs.time":
				info.CommitDate = setting.Value
			}
		}
	}
	if info.GitVersion == "" || info.GitVersion == "(devel)" {
		info.GitVersion = "v0.0.0-devel"
	}
	return info
}
