package main

import (
	"bytes"
	"encoding/json"
	"io"
	"os"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/layout"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/google/go-containerregistry/pkg/v1/types"
)

// platformImage is the content of the image for one target.
type platformImage struct {
	target
	layers []tree
}

func (r *release) buildImage(content platformImage) v1.Image {
	image := mutate.ConfigMediaType(mutate.MediaType(empty.Image, types.OCIManifestSchema1), types.OCIConfigJSON)
	image = must(mutate.ConfigFile(image, &v1.ConfigFile{
		OS: content.os, Architecture: content.arch, Created: v1.Time{Time: r.commitTime}, RootFS: v1.RootFS{Type: "layers"},
		Config: v1.Config{
			Entrypoint: []string{"/go-runner"},
			Env:        []string{"PATH=/usr/local/bin:/usr/sbin:/usr/bin"},
			Labels: map[string]string{
				"org.opencontainers.image.title":    "Sluice",
				"org.opencontainers.image.version":  r.version,
				"org.opencontainers.image.revision": r.commit,
			},
		},
	}))
	for _, files := range content.layers {
		compressed := compressGzip(files.encodeTar())
		open := func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(compressed)), nil }
		image = must(mutate.AppendLayers(image, must(tarball.LayerFromOpener(open, tarball.WithMediaType(types.OCILayer)))))
	}
	return image
}

// writeImageArchive writes an OCI layout with one multi-platform image, as a tar file.
func (r *release) writeImageArchive(contents []platformImage) error {
	reference := r.getImageRepository() + ":" + r.version
	var platforms []mutate.IndexAddendum
	var dockerManifest tarball.Manifest // "docker load" reads this in place of the OCI index
	for _, content := range contents {
		image := r.buildImage(content)
		platforms = append(platforms, mutate.IndexAddendum{Add: image, Descriptor: v1.Descriptor{Platform: must(image.ConfigFile()).Platform()}})
		manifest := must(image.Manifest())
		entry := tarball.Descriptor{Config: "blobs/sha256/" + manifest.Config.Digest.Hex, RepoTags: []string{reference + "-" + content.arch}}
		for _, layer := range manifest.Layers {
			entry.Layers = append(entry.Layers, "blobs/sha256/"+layer.Digest.Hex)
		}
		dockerManifest = append(dockerManifest, entry)
	}
	index := mutate.AppendManifests(empty.Index, mutate.IndexAddendum{
		Add:        mutate.AppendManifests(empty.Index, platforms...),
		Descriptor: v1.Descriptor{Annotations: map[string]string{"org.opencontainers.image.ref.name": r.version, "io.containerd.image.name": reference}},
	})
	directory, err := os.MkdirTemp("", "sluice-image-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(directory)
	if _, err := layout.Write(directory, index); err != nil {
		return err
	}
	files, err := readTree(directory, "")
	if err != nil {
		return err
	}
	files["manifest.json"] = newFile(0o644, must(json.Marshal(dockerManifest)))
	return r.writeArtifact("sluice-image.tar", files.encodeTar())
}
