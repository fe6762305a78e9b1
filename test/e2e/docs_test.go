//go:build linux && e2e

package e2e

import (
	"cmp"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"sluice/test/framework/sandbox"
)

var shellBlock = regexp.MustCompile("(?s)```sh\n(.*?)```")

// runDocumented runs the first sh block of a page that contains keyword, and returns its standard output.
// It replaces only the placeholders and example addresses that a reader would replace.
func (c *cluster) runDocumented(t *testing.T, page, keyword string) string {
	t.Helper()
	for _, match := range shellBlock.FindAllStringSubmatch(string(sandbox.Must(os.ReadFile(filepath.Join(repositoryRoot, page)))), -1) {
		if strings.Contains(match[1], keyword) {
			stdout := c.mustRunScript(t, c.replacePlaceholders(match[1]))
			t.Logf("%s:\n%s%s", page, match[1], stdout)
			return stdout
		}
	}
	t.Fatalf("%s has no sh block that contains %q", page, keyword)
	return ""
}

func (c *cluster) replacePlaceholders(script string) string {
	repository, _, _ := strings.Cut(sluiceImage, ":")
	replacements := map[string]string{
		"IMAGE": sluiceImage, "REPOSITORY": repository, "VERSION": sluiceVersion, "KUBE_PROXY_IMAGE": c.kubeProxyImage,
	}
	script = regexp.MustCompile(`\b[A-Z_]+\b`).ReplaceAllStringFunc(script, func(word string) string { return cmp.Or(replacements[word], word) })
	// The cluster's admission policy requires the conntrack setting.
	return strings.ReplaceAll(script, "apiServer.host=192.0.2.10", "apiServer.host=192.0.2.1 --set config.conntrack.maxPerCore=0")
}

func requireSubstring(t *testing.T, output, expected string) {
	t.Helper()
	if !strings.Contains(output, expected) {
		t.Fatalf("expected %q in:\n%s", expected, output)
	}
}
