package main

import (
	"cmp"
	"fmt"
	"os/exec"
	"regexp"
	"strings"
	"time"
)

// stamp identifies the source of a release. Outside a git checkout, commit is empty and commitTime is the Unix epoch.
type stamp struct {
	version, commit string
	commitTime      time.Time
}

// readStamp derives the version from git if version is empty.
func readStamp(version string) (stamp, error) {
	s := stamp{commit: queryGit("rev-parse", "HEAD")}
	s.version = cmp.Or(version, queryGit("describe", "--tags", "--dirty", "--match=v*"),
		"v0.0.0-"+cmp.Or(queryGit("describe", "--always", "--dirty", "--exclude=*", "--abbrev=12"), "devel"))
	if !regexp.MustCompile(`^\w[\w.-]{0,99}$`).MatchString(s.version) {
		return s, fmt.Errorf("-version: %q is not a valid image tag", s.version)
	}
	commitTime, err := time.Parse(time.RFC3339, cmp.Or(queryGit("log", "-1", "--no-show-signature", "--format=%cI"), "1970-01-01T00:00:00Z"))
	s.commitTime = commitTime.UTC()
	return s, err
}

// queryGit returns "" if git fails, as it does without a repository or a matching tag.
func queryGit(args ...string) string {
	stdout, err := exec.Command("git", args...).Output()
	if err != nil {
		return ""
	}
	return strings.TrimSpace(string(stdout))
}

func (s stamp) formatLinkerFlags() string {
	return fmt.Sprintf("-X %[1]s.release=%[2]s -X %[1]s.commit=%[3]s -X %[1]s.commitDate=%[4]s",
		"sluice/internal/version", s.version, s.commit, s.commitTime.Format(time.RFC3339))
}
