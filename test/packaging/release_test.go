//go:build linux

package packaging

import (
	"bytes"
	"debug/buildinfo"
	"os"
	"runtime"
	"slices"
	"strings"
	"testing"

	cdx "github.com/CycloneDX/cyclonedx-go"
	"github.com/google/go-containerregistry/pkg/v1/layout"
	"github.com/google/go-containerregistry/pkg/v1/validate"

	"sluice/test/framework/sandbox"
)

func TestImageArchiveIsValid(t *testing.T) {
	requireProgram(t, "apt-get")
	directory := t.TempDir()
	runProgram(t, "tar", "-xf", getReleasePath("sluice-image.tar"), "--no-same-owner", "-C", directory)
	sandbox.RequireNoError(t, validate.Index(sandbox.Must(layout.ImageIndexFromPath(directory))))
}

func TestPackagedChartDefaultsToTheReleasedImage(t *testing.T) {
	requireProgram(t, "helm")
	archive := getReleasePath("sluice-" + strings.TrimPrefix(version, "v") + ".tgz")
	runProgram(t, "helm", "lint", "--strict", archive, "--set=apiServer.host=api")
	if manifest := runProgram(t, "helm", "template", archive, "--set=apiServer.host=api"); !strings.Contains(manifest, `"`+repository+":"+version+`"`) {
		t.Errorf("expected the image %s:%s in:\n%s", repository, version, manifest)
	}
}

func TestSBOMListsModulesAndPackages(t *testing.T) {
	requireProgram(t, "apt-get")
	file := sandbox.Must(os.Open(getReleasePath("sluice.cdx.json")))
	defer file.Close()
	var document cdx.BOM
	sandbox.RequireNoError(t, cdx.NewBOMDecoder(file, cdx.BOMFileFormatJSON).Decode(&document))
	dependencies := map[string][]string{}
	for _, dependency := range *document.Dependencies {
		dependencies[dependency.Ref] = *dependency.Dependencies
	}
	platform := "-linux-" + runtime.GOARCH
	for reference, expected := range map[string]string{
		"sluice" + platform:         "pkg:golang/github.com/cilium/ebpf@v",
		"kubectl-sluice" + platform: "pkg:golang/stdlib@1.",
		"image" + platform:          "/nftables@",
	} {
		if !slices.ContainsFunc(dependencies[reference], func(packageURL string) bool { return strings.Contains(packageURL, expected) }) {
			t.Errorf("%s has no dependency that contains %q: %v", reference, expected, dependencies[reference])
		}
	}
}

func TestBinaryLinksNoReleaseTooling(t *testing.T) {
	for _, module := range sandbox.Must(buildinfo.ReadFile(getBinaryPath())).Deps {
		if strings.Contains(module.Path, "go-containerregistry") || strings.Contains(module.Path, "cyclonedx") {
			t.Errorf("the node's binary links %s", module.Path)
		}
	}
}

// A template can call any method by name, so the linker then keeps every exported method, which adds 5 MiB.
func TestBinaryLinksNoTemplateExecution(t *testing.T) {
	if bytes.Contains(sandbox.Must(os.ReadFile(getBinaryPath())), []byte("text/template.(*state).evalField")) {
		t.Error("the node's binary executes a text/template; go build -ldflags=-dumpdep shows the caller")
	}
}
