package main

import (
	"fmt"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
)

var semanticVersion = regexp.MustCompile(`^v?(\d+\.\d+\.\d+(-[\w.-]+)?)$`)

// writeChart does the work of "helm package", whose archives contain timestamps and so cannot be reproduced.
func (r *release) writeChart() error {
	root, err := runCommand(exec.Command("go", "list", "-m", "-f={{.Dir}}"))
	if err != nil {
		return err
	}
	files, err := readTree(filepath.Join(strings.TrimSpace(string(root)), "deploy", "chart"), "sluice")
	if err != nil {
		return err
	}
	chartVersion := "0.0.0-" + r.version // Helm requires a semantic version
	if match := semanticVersion.FindStringSubmatch(r.version); match != nil {
		chartVersion = match[1]
	}
	chartVersion = strings.ReplaceAll(chartVersion, "_", "-")
	files.setYAMLField("sluice/Chart.yaml", "version", chartVersion)
	files.setYAMLField("sluice/Chart.yaml", "appVersion", r.version)
	files.setYAMLField("sluice/values.yaml", "  repository", r.repository)
	return r.writeArtifact("sluice-"+chartVersion+".tgz", compressGzip(files.encodeTar()))
}

// setYAMLField replaces the line of key, which includes its indentation. Unlike an encoder, it keeps the file's comments.
func (t tree) setYAMLField(path, key, value string) {
	line := regexp.MustCompile(`(?m)^` + key + `: .*$`)
	t[path] = newFile(0o644, line.ReplaceAllLiteral(t[path].content, fmt.Appendf(nil, "%s: %q", key, value)))
}
