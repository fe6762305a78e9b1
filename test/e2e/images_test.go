//go:build linux && e2e

package e2e

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"errors"
	"io"
	"os"
	"os/exec"
	"runtime"

	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/tarball"

	"sluice/test/framework/sandbox"
)

// writeImages writes the archives that each node imports: Sluice's, those of the other pods, and any for upstream's tests.
func writeImages(kubeProxyImage string) error {
	sluiceArchive, directory := getDistPath("sluice-image.tar"), getStatePath("shared", "images")
	if err := os.MkdirAll(directory, 0o755); err != nil {
		return err
	}
	archives := append(listUpstreamImages(), sluiceArchive)
	if _, err := captureOutput(exec.Command("cp", append(archives, directory)...)); err != nil {
		return err
	}
	// The first layer of Sluice's image has the C library, a shell, iptables and nft, which are all that the others need.
	systemLayer := sandbox.Must(sandbox.Must(tarball.ImageFromPath(sluiceArchive, new(sandbox.Must(name.NewTag(sluiceImage+"-"+runtime.GOARCH))))).Layers())[0]
	kubeProxyLinks := map[string]string{}
	for _, program := range []string{"iptables", "iptables-save", "iptables-restore", "ip6tables", "ip6tables-save", "ip6tables-restore"} {
		kubeProxyLinks["usr/local/bin/"+program] = "/usr/sbin/xtables-nft-multi"
	}
	workloadLayer := newProgramLayer("workload", getStatePath("workload"), nil)
	images := map[name.Reference]v1.Image{}
	for reference, image := range map[string]v1.Image{
		kubeProxyImage:               newImage(nil, systemLayer, newProgramLayer("kube-proxy", sandbox.Must(exec.LookPath("kube-proxy")), kubeProxyLinks)),
		"cluster.test/coredns:test":  newImage([]string{"coredns"}, systemLayer, newProgramLayer("coredns", sandbox.Must(exec.LookPath("coredns")), nil)),
		"cluster.test/workload:test": newImage([]string{"workload"}, workloadLayer),
		"cluster.test/pause:test":    newImage([]string{"workload", "pause"}, workloadLayer),
	} {
		images[sandbox.Must(name.NewTag(reference))] = image
	}
	return tarball.MultiRefWriteToFile(directory+"/cluster.tar", images)
}

func newImage(entrypoint []string, layers ...v1.Layer) v1.Image {
	base := sandbox.Must(mutate.ConfigFile(empty.Image, &v1.ConfigFile{
		OS: "linux", Architecture: runtime.GOARCH, RootFS: v1.RootFS{Type: "layers"},
		Config: v1.Config{Entrypoint: entrypoint, Env: []string{"PATH=/usr/local/bin:/usr/sbin:/usr/bin"}},
	}))
	return sandbox.Must(mutate.AppendLayers(base, layers...))
}

// newProgramLayer has the file sourcePath as /usr/local/bin/<program>, and symlinks, which maps paths to their targets.
func newProgramLayer(program, sourcePath string, symlinks map[string]string) v1.Layer {
	content := sandbox.Must(os.ReadFile(sourcePath))
	var archive bytes.Buffer
	compressor := sandbox.Must(gzip.NewWriterLevel(&archive, gzip.NoCompression))
	writer := tar.NewWriter(compressor)
	err := writer.WriteHeader(&tar.Header{Name: "usr/local/bin/" + program, Mode: 0o755, Size: int64(len(content))})
	sandbox.Must(writer.Write(content))
	for path, target := range symlinks {
		err = errors.Join(err, writer.WriteHeader(&tar.Header{Name: path, Typeflag: tar.TypeSymlink, Linkname: target}))
	}
	compressed := sandbox.Must(&archive, errors.Join(err, writer.Close(), compressor.Close())).Bytes()
	return sandbox.Must(tarball.LayerFromOpener(func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(compressed)), nil }))
}
