package main

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"io/fs"
	"maps"
	"os"
	"path"
	"slices"
)

// tree is a file system in memory, by path without a leading slash.
type tree map[string]entry

type entry struct {
	tarType    byte
	mode       int64
	linkTarget string
	content    []byte
}

func newFile(mode int64, content []byte) entry {
	return entry{tarType: tar.TypeReg, mode: mode, content: content}
}

func newDirectory(mode int64) entry { return entry{tarType: tar.TypeDir, mode: mode} }

func newSymlink(linkTarget string) entry {
	return entry{tarType: tar.TypeSymlink, mode: 0o777, linkTarget: linkTarget}
}

// readTree returns the files below directory, with prefix before their paths.
func readTree(directory, prefix string) (tree, error) {
	files, source := tree{}, os.DirFS(directory)
	return files, fs.WalkDir(source, ".", func(name string, info fs.DirEntry, err error) error {
		if err != nil || info.IsDir() {
			return err
		}
		content, err := fs.ReadFile(source, name)
		files[path.Join(prefix, name)] = newFile(0o644, content)
		return err
	})
}

// encodeTar depends only on the tree's content, so that a build can be reproduced.
func (t tree) encodeTar() []byte {
	entries := maps.Clone(t)
	for name := range t {
		for parent := path.Dir(name); parent != "."; parent = path.Dir(parent) {
			if _, exists := entries[parent]; !exists {
				entries[parent] = newDirectory(0o755)
			}
		}
	}
	var archive bytes.Buffer
	writer := tar.NewWriter(&archive)
	for _, name := range slices.Sorted(maps.Keys(entries)) {
		e := entries[name]
		if e.tarType == tar.TypeDir {
			name += "/"
		}
		panicOnError(writer.WriteHeader(&tar.Header{Name: name, Typeflag: e.tarType, Mode: e.mode, Linkname: e.linkTarget, Size: int64(len(e.content))}))
		must(writer.Write(e.content))
	}
	panicOnError(writer.Close())
	return archive.Bytes()
}

func compressGzip(content []byte) []byte {
	var compressed bytes.Buffer
	writer := gzip.NewWriter(&compressed)
	must(writer.Write(content))
	panicOnError(writer.Close())
	return compressed.Bytes()
}

// must and panicOnError are for operations in memory, which fail only through a bug.
func must[T any](result T, err error) T {
	panicOnError(err)
	return result
}

func panicOnError(err error) {
	if err != nil {
		panic(err)
	}
}
