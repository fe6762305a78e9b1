package main

import (
	"bufio"
	"bytes"
	"crypto/sha256"
	"debug/buildinfo"
	"fmt"
	"maps"
	"net/textproto"
	"net/url"
	"slices"
	"strings"
	"time"

	cdx "github.com/CycloneDX/cyclonedx-go"
)

// sbom collects the Go modules of each binary and the Debian packages of each image.
type sbom struct {
	components   map[string]cdx.Component // by BOMRef
	dependencies map[string][]string      // the BOMRefs that a BOMRef depends on
}

const rootReference = "sluice"

func (s *sbom) addComponent(parentReference string, component cdx.Component) {
	if s.components == nil {
		s.components, s.dependencies = map[string]cdx.Component{}, map[string][]string{}
	}
	s.components[component.BOMRef] = component
	s.dependencies[parentReference] = append(s.dependencies[parentReference], component.BOMRef)
}

// addLibrary adds a package whose package URL has the prefix "pkg:<namespace>/" and the suffix qualifiers.
func (s *sbom) addLibrary(parentReference, namespace, name, version, qualifiers string) {
	packageURL := "pkg:" + namespace + "/" + strings.ReplaceAll(name, "+", "%2B") + "@" + url.QueryEscape(version) + qualifiers
	s.addComponent(parentReference, cdx.Component{BOMRef: packageURL, Type: cdx.ComponentTypeLibrary, Name: name, Version: version, PackageURL: packageURL})
}

// addBinary adds the modules that the linker recorded, so it omits those that only tests and tools use.
func (s *sbom) addBinary(fileName, version string, binary []byte) error {
	build, err := buildinfo.Read(bytes.NewReader(binary))
	if err != nil {
		return fmt.Errorf("%s: %w", fileName, err)
	}
	s.addComponent(rootReference, cdx.Component{
		BOMRef: fileName, Type: cdx.ComponentTypeApplication, Name: fileName, Version: version,
		Hashes: &[]cdx.Hash{{Algorithm: cdx.HashAlgoSHA256, Value: fmt.Sprintf("%x", sha256.Sum256(binary))}},
	})
	s.addLibrary(fileName, "golang", "stdlib", strings.TrimPrefix(build.GoVersion, "go"), "")
	for _, module := range build.Deps {
		s.addLibrary(fileName, "golang", module.Path, module.Version, "")
	}
	return nil
}

// addImage adds the image of t, which has its binary and the packages that system has records of.
func (s *sbom) addImage(t target, version string, system tree) error {
	reference := "image-" + t.os + "-" + t.arch
	s.addComponent(rootReference, cdx.Component{BOMRef: reference, Type: cdx.ComponentTypeContainer, Name: reference, Version: version})
	s.dependencies[reference] = []string{"sluice-" + t.os + "-" + t.arch}
	osRelease := map[string]string{}
	for line := range strings.Lines(string(system["usr/lib/os-release"].content)) {
		key, value, _ := strings.Cut(line, "=")
		osRelease[key] = strings.Trim(value, "\"\n")
	}
	for _, path := range slices.Sorted(maps.Keys(system)) {
		if !strings.HasPrefix(path, packageRecordDirectory) {
			continue
		}
		// A control file has the syntax of a MIME header.
		record, err := textproto.NewReader(bufio.NewReader(strings.NewReader(string(system[path].content) + "\n"))).ReadMIMEHeader()
		if err != nil {
			return fmt.Errorf("%s: %w", path, err)
		}
		qualifiers := fmt.Sprintf("?arch=%s&distro=%s-%s", record.Get("Architecture"), osRelease["ID"], osRelease["VERSION_ID"])
		s.addLibrary(reference, "deb/"+osRelease["ID"], record.Get("Package"), record.Get("Version"), qualifiers)
	}
	return nil
}

func (r *release) writeSBOM() error {
	document := cdx.NewBOM()
	document.Metadata = &cdx.Metadata{
		Timestamp: r.commitTime.Format(time.RFC3339),
		Component: &cdx.Component{BOMRef: rootReference, Type: cdx.ComponentTypeApplication, Name: "sluice", Version: r.version},
	}
	document.Components, document.Dependencies = &[]cdx.Component{}, &[]cdx.Dependency{}
	for _, reference := range slices.Sorted(maps.Keys(r.sbom.components)) {
		*document.Components = append(*document.Components, r.sbom.components[reference])
	}
	for _, reference := range slices.Sorted(maps.Keys(r.sbom.dependencies)) {
		*document.Dependencies = append(*document.Dependencies, cdx.Dependency{Ref: reference, Dependencies: new(r.sbom.dependencies[reference])})
	}
	var encoded bytes.Buffer
	if err := cdx.NewBOMEncoder(&encoded, cdx.BOMFileFormatJSON).SetPretty(true).SetEscapeHTML(false).EncodeVersion(document, cdx.SpecVersion1_6); err != nil {
		return err
	}
	return r.writeArtifact("sluice.cdx.json", encoded.Bytes())
}
