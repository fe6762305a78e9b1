package main

import (
	"archive/tar"
	"bytes"
	_ "embed"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
)

// packagesWithDependencies has iptables and modprobe, which Sluice runs, and nft and conntrack, which operators debug with.
var packagesWithDependencies = []string{"iptables", "kmod", "nftables", "conntrack"}

// packagesWithoutDependencies need theirs only for their install scripts. Some clusters start kube-proxy through sh.
var packagesWithoutDependencies = []string{"ca-certificates", "dash", "base-files"}

var (
	unmergedPrefix = regexp.MustCompile(`^(bin|sbin|lib|lib64)/`)
	includedPath   = regexp.MustCompile(`^usr/(` + strings.Join([]string{
		`s?bin/(xtables-\w+-multi|ip6?tables-(nft|legacy)(-save|-restore)?|nft|conntrack|kmod|modprobe|lsmod|dash|sh)`,
		`lib(64)?/([\w-]+-gnu/(xtables/)?)?[^/]+\.so[.\d]*`,
		`lib/os-release`,
		`share/ca-certificates/.*\.crt`,
		`share/doc/[^/]+/copyright`,
		`share/common-licenses/.*`,
	}, "|") + `)$|^etc/(protocols|services|os-release|debian_version)$`)
)

// packageRecordDirectory is where vulnerability scanners look for the packages of an image without dpkg.
const packageRecordDirectory = "var/lib/dpkg/status.d/"

//go:embed iptables-save.sh
var iptablesSaveScript []byte

func newSluiceLayer(binary []byte) tree {
	return tree{
		"usr/local/bin/sluice":     newFile(0o755, binary),
		"usr/local/bin/kube-proxy": newSymlink("sluice"),
		"go-runner":                newSymlink("usr/local/bin/sluice"),
	}
}

// buildBaseSystem returns the image's files without Sluice.
func (r *release) buildBaseSystem(t target) (tree, error) {
	dir, err := os.MkdirTemp("", "sluice-dist-")
	if err != nil {
		return nil, err
	}
	defer os.RemoveAll(dir)
	debs, err := downloadPackages(dir, t.arch, r.aptSources)
	if err != nil {
		return nil, fmt.Errorf("fetching the image's %s packages (see -apt-sources and -image): %w", t.arch, err)
	}
	system := tree{
		"bin": newSymlink("usr/bin"), "sbin": newSymlink("usr/sbin"), "lib": newSymlink("usr/lib"), "lib64": newSymlink("usr/lib64"),
		"usr/lib64": newDirectory(0o755), "usr/lib/modules": newDirectory(0o755),
		"dev": newDirectory(0o755), "proc": newDirectory(0o555), "sys": newDirectory(0o555), "tmp": newDirectory(0o1777),
		"run": newDirectory(0o755), "var/run": newSymlink("../run"),
		"etc/passwd": newFile(0o644, []byte("root:x:0:0::/:/bin/sh\n")),
		"etc/group":  newFile(0o644, []byte("root:x:0:\n")),

		"usr/sbin/iptables-save": newFile(0o755, iptablesSaveScript), "usr/sbin/ip6tables-save": newSymlink("iptables-save"),
	}
	for _, deb := range debs {
		if err := system.unpackPackage(deb); err != nil {
			return nil, fmt.Errorf("%s: %w", filepath.Base(deb), err)
		}
	}
	system.bundleCertificates()
	return system, r.sbom.addImage(t, r.version, system)
}

// downloadPackages runs apt with a state of its own, in which nothing is installed, and
// so fetches every dependency. It changes nothing outside dir.
func downloadPackages(dir, arch, sources string) ([]string, error) {
	conf := fmt.Sprintf(`APT::Architecture %[1]q; #clear APT::Architectures; APT::Architectures { %[1]q; };
Dir::State %[2]q; Dir::State::status "/dev/null"; Dir::Cache %[2]q; Dir::Cache::archives %[2]q;
APT::Install-Recommends "false"; APT::Update::Error-Mode "any"; Acquire::Languages "none"; Debug::NoLocking "true";
#clear APT::Update::Pre-Invoke; #clear APT::Update::Post-Invoke; #clear APT::Update::Post-Invoke-Success;
`, arch, dir)
	if sources != "" {
		absolute, err := filepath.Abs(sources)
		if err != nil {
			return nil, err
		}
		conf += fmt.Sprintf("Dir::Etc::sourcelist %q; Dir::Etc::sourceparts \"-\";\n", absolute)
	}
	err := errors.Join(
		os.WriteFile(filepath.Join(dir, "apt.conf"), []byte(conf), 0o644),
		os.MkdirAll(filepath.Join(dir, "lists", "partial"), 0o755))
	for _, args := range [][]string{
		{"update"},
		append([]string{"install", "--download-only", "--yes"}, packagesWithDependencies...),
		append([]string{"download"}, packagesWithoutDependencies...),
	} {
		if err != nil {
			return nil, err
		}
		cmd := exec.Command("apt-get", append([]string{"--config-file=apt.conf", "--quiet"}, args...)...)
		cmd.Dir = dir
		_, err = runCommand(cmd)
	}
	if err != nil {
		return nil, err
	}
	return filepath.Glob(filepath.Join(dir, "*.deb"))
}

// unpackPackage adds a package's selected files and its record.
func (t tree) unpackPackage(deb string) error {
	control, err := runCommand(exec.Command("dpkg-deb", "--field", deb))
	if err != nil {
		return err
	}
	name, _, _ := strings.Cut(filepath.Base(deb), "_")
	t[packageRecordDirectory+name] = newFile(0o644, control)

	data, err := runCommand(exec.Command("dpkg-deb", "--fsys-tarfile", deb))
	if err != nil {
		return err
	}
	for r := tar.NewReader(bytes.NewReader(data)); ; {
		header, err := r.Next()
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		name := toMergedUsrPath(header.Name)
		if !includedPath.MatchString(name) {
			continue
		}
		switch header.Typeflag {
		case tar.TypeSymlink:
			t[name] = newSymlink(header.Linkname)
		case tar.TypeLink:
			t[name] = t[toMergedUsrPath(header.Linkname)]
		case tar.TypeReg:
			content, err := io.ReadAll(r)
			if err != nil {
				return err
			}
			t[name] = newFile(header.Mode&0o755, content)
		}
	}
}

// toMergedUsrPath moves a path of /bin, /sbin or /lib under /usr.
func toMergedUsrPath(name string) string {
	return unmergedPrefix.ReplaceAllString(path.Clean(name), "usr/$0")
}

// bundleCertificates does the work of the package's install script.
func (t tree) bundleCertificates() {
	var bundle []byte
	for _, name := range slices.Sorted(maps.Keys(t)) {
		if strings.HasPrefix(name, "usr/share/ca-certificates/") {
			bundle = append(append(bundle, bytes.TrimSpace(t[name].content)...), '\n')
			delete(t, name)
		}
	}
	t["etc/ssl/certs/ca-certificates.crt"] = newFile(0o644, bundle)
}
