// Dist builds a release: the static binaries of each target, one OCI image archive for
// the Linux targets, the packaged chart, an SBOM and their checksums.
// It needs go, apt-get and dpkg-deb, but no container daemon and no root.
package main

import (
	"bytes"
	"cmp"
	"crypto/sha256"
	"flag"
	"fmt"
	"log"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"github.com/google/go-containerregistry/pkg/name"
)

// target is a platform that gets binaries. For the Linux targets, Go and Debian use the same architecture names.
type target struct{ os, arch string }

var allTargets = []target{{"linux", "amd64"}, {"linux", "arm64"}, {"windows", "amd64"}, {"darwin", "amd64"}, {"darwin", "arm64"}}

func (t target) String() string { return t.os + "/" + t.arch }

// release holds the options and the accumulated results of one run.
type release struct {
	stamp
	repository      string
	outputDirectory string
	aptSources      string

	checksums bytes.Buffer
	sbom      sbom
}

func main() {
	log.SetFlags(0)
	var r release
	flag.StringVar(&r.version, "version", os.Getenv("VERSION"), "the release's version (default: $VERSION, or else from git)")
	flag.StringVar(&r.repository, "repository", os.Getenv("REPOSITORY"), "the image's repository, which the packaged chart then defaults to (default: $REPOSITORY)")
	flag.StringVar(&r.outputDirectory, "out", "dist", "the output directory")
	flag.StringVar(&r.aptSources, "apt-sources", "", "a .list or .sources file for the image's packages (default: this machine's sources)")
	targetList := flag.String("targets", "", "a comma-separated list of OS/ARCH (default: all)")
	withImage := flag.Bool("image", true, "build the image archive")
	layerPath := flag.String("layer", "", "write only the image's file system, for one target, to this tar file")
	flag.Parse()

	targets, err := parseTargets(*targetList)
	if err == nil {
		err = r.initialize()
	}
	switch {
	case err != nil:
	case *layerPath != "":
		err = r.writeLayer(targets, *layerPath)
	default:
		err = r.buildAll(targets, *withImage)
	}
	if err != nil {
		log.Fatal("dist: ", err)
	}
}

func parseTargets(list string) (targets []target, _ error) {
	if list == "" {
		return allTargets, nil
	}
	for item := range strings.SplitSeq(list, ",") {
		index := slices.IndexFunc(allTargets, func(t target) bool { return t.String() == item })
		if index < 0 {
			return nil, fmt.Errorf("-targets: %q is not one of %v", item, allTargets)
		}
		targets = append(targets, allTargets[index])
	}
	return targets, nil
}

func (r *release) initialize() (err error) {
	if r.stamp, err = readStamp(r.version); err != nil {
		return err
	}
	if _, err := name.NewRepository(r.getImageRepository()); err != nil {
		return fmt.Errorf("-repository: %w", err)
	}
	return os.MkdirAll(r.outputDirectory, 0o755)
}

func (r *release) getImageRepository() string { return cmp.Or(r.repository, "localhost/sluice") }

func (r *release) buildAll(targets []target, withImage bool) error {
	var images []platformImage
	for _, t := range targets {
		binary, err := r.compileProgram("sluice", t)
		if err != nil {
			return err
		}
		if _, err := r.compileProgram("kubectl-sluice", t); err != nil {
			return err
		}
		if withImage && t.os == "linux" {
			system, err := r.buildBaseSystem(t)
			if err != nil {
				return err
			}
			images = append(images, platformImage{t, []tree{system, newSluiceLayer(binary)}})
		}
	}
	if len(images) > 0 {
		if err := r.writeImageArchive(images); err != nil {
			return err
		}
	}
	if err := r.writeChart(); err != nil {
		return err
	}
	if err := r.writeSBOM(); err != nil {
		return err
	}
	return os.WriteFile(filepath.Join(r.outputDirectory, "SHA256SUMS"), r.checksums.Bytes(), 0o644)
}

// writeLayer serves the Dockerfile, so that the image's content is defined once.
func (r *release) writeLayer(targets []target, path string) error {
	if len(targets) != 1 || targets[0].os != "linux" {
		return fmt.Errorf("-layer takes one Linux target, not %v", targets)
	}
	binary, err := r.compileProgram("sluice", targets[0])
	if err != nil {
		return err
	}
	files, err := r.buildBaseSystem(targets[0])
	if err != nil {
		return err
	}
	maps.Copy(files, newSluiceLayer(binary))
	return os.WriteFile(path, files.encodeTar(), 0o644)
}

// compileProgram builds cmd/<program> and returns the binary.
func (r *release) compileProgram(program string, t target) ([]byte, error) {
	fileName := program + "-" + t.os + "-" + t.arch
	if t.os == "windows" {
		fileName += ".exe"
	}
	path := filepath.Join(r.outputDirectory, fileName)
	cmd := exec.Command("go", "build", "-trimpath", "-buildvcs=false", "-tags=grpcnotrace", "-o", path,
		"-ldflags=-s -w "+r.formatLinkerFlags(), "sluice/cmd/"+program)
	// The last three override the caller's settings, which would change the binary.
	cmd.Env = append(os.Environ(), "CGO_ENABLED=0", "GOOS="+t.os, "GOARCH="+t.arch, "GOFLAGS=-mod=readonly", "GOAMD64=v1", "GOARM64=v8.0")
	if _, err := runCommand(cmd); err != nil {
		return nil, err
	}
	binary, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	r.recordChecksum(fileName, binary)
	return binary, r.sbom.addBinary(fileName, r.version, binary)
}

func (r *release) writeArtifact(fileName string, content []byte) error {
	r.recordChecksum(fileName, content)
	return os.WriteFile(filepath.Join(r.outputDirectory, fileName), content, 0o644)
}

func (r *release) recordChecksum(fileName string, content []byte) {
	fmt.Fprintf(&r.checksums, "%x  %s\n", sha256.Sum256(content), fileName)
	log.Printf("%s %s (%.1f MiB)", filepath.Join(r.outputDirectory, fileName), r.version, float64(len(content))/(1<<20))
}

// runCommand returns the standard output of cmd, and includes its standard error in the error.
func runCommand(cmd *exec.Cmd) ([]byte, error) {
	var stderr bytes.Buffer
	cmd.Stderr = &stderr
	stdout, err := cmd.Output()
	if err != nil {
		return nil, fmt.Errorf("%s: %w\n%s", cmd, err, &stderr)
	}
	return stdout, nil
}
