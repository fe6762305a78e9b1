package config

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"maps"
	"os"
	"slices"
	"strings"
	"time"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	utilyaml "k8s.io/apimachinery/pkg/util/yaml"
	"k8s.io/kube-proxy/config/v1alpha1"
	"sigs.k8s.io/yaml"
)

const (
	kind        = "KubeProxyConfiguration"
	apiVersion  = v1alpha1.GroupName + "/v1alpha1"
	maxFileSize = 1 << 20 // that of a ConfigMap
)

// File is a configuration file as it was read.
type File struct {
	Path    string
	content []byte
}

func readFile(path string) (File, error) {
	file, err := os.Open(path)
	if err != nil {
		return File{}, err
	}
	defer file.Close()
	text := transform.NewReader(file, unicode.BOMOverride(transform.Nop))
	content, err := io.ReadAll(io.LimitReader(text, maxFileSize+1))
	if len(content) > maxFileSize {
		err = fmt.Errorf("%s is larger than 1 MiB", path)
	}
	return File{path, content}, err
}

// Watch logs each change to the file until ctx ends. Comparing content catches a
// write, a rename and a ConfigMap's swap of symbolic links alike.
func (f File) Watch(ctx context.Context, interval time.Duration) {
	if info, err := os.Stat(f.Path); err != nil || !info.Mode().IsRegular() {
		return // no file, or a pipe
	}
	ticker := time.NewTicker(interval)
	defer ticker.Stop()
	for last := f.content; ; {
		select {
		case <-ctx.Done():
			return
		case <-ticker.C:
		}
		now, err := readFile(f.Path)
		if err != nil || bytes.Equal(now.content, last) {
			continue
		}
		last = now.content
		if bytes.Equal(last, f.content) {
			slog.Info("The configuration file is again the one in use", "file", f.Path)
		} else {
			slog.Warn("The configuration file has changed; restart to apply it", "file", f.Path)
		}
	}
}

// object is a JSON object whose values are not yet decoded.
type object map[string]json.RawMessage

// findConfiguration finds the KubeProxyConfiguration among the file's documents:
// kubeadm prints it after two of its own.
func (l *loader) findConfiguration(content []byte) (found object, err error) {
	documents := utilyaml.NewYAMLReader(bufio.NewReader(bytes.NewReader(content)))
	for n := 1; ; n++ {
		text, err := documents.Read()
		if errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return nil, err
		}
		var meta metav1.TypeMeta
		var fields object
		data, err := l.toJSON(text)
		if err == nil {
			err = cmp.Or(json.Unmarshal(data, &meta), json.Unmarshal(data, &fields))
		}
		if err != nil {
			return nil, fmt.Errorf("document %d: %w", n, err)
		}
		switch {
		case meta.Kind != kind:
			continue
		case meta.APIVersion != apiVersion:
			return nil, fmt.Errorf("apiVersion: %q is not %s", meta.APIVersion, apiVersion)
		case found != nil:
			return nil, fmt.Errorf("document %d is a second %s", n, kind)
		}
		found = fields
	}
	if found == nil {
		return nil, fmt.Errorf("no document has kind: %s and apiVersion: %s", kind, apiVersion)
	}
	delete(found, "kind")
	delete(found, "apiVersion")
	return found, nil
}

// toJSON keeps JSON from the YAML parser, which lacks some of its escapes.
func (l *loader) toJSON(text []byte) ([]byte, error) {
	if json.Valid(text) {
		return text, nil
	}
	data, err := yaml.YAMLToJSON(text)
	if _, strictErr := yaml.YAMLToJSONStrict(text); err == nil && strictErr != nil {
		l.addNotice(slog.LevelWarn, "A field is given twice; the last one counts", strictErr.Error())
	}
	return data, err
}

// decode sets one field at a time, so that every bad value is reported, under its name.
func (l *loader) decode(prefix string, fields object) {
	for _, name := range slices.Sorted(maps.Keys(fields)) {
		path, value := prefix+name, fields[name]
		s := l.settings.find(func(s *setting) bool { return s.field == path || strings.HasPrefix(s.field, path+".") })
		switch {
		case s == nil || strings.Contains(name, "."):
			l.addNotice(slog.LevelWarn, "Ignoring an unknown field", path)
		case string(value) == "null":
		case s.field == path:
			if err := json.Unmarshal(value, s.target); err != nil {
				l.addNamedError(path, fmt.Errorf("%.80s is not %s", value, s.describeExpectedType()))
				s.getValue().SetZero()
			}
		default:
			var section object
			if err := json.Unmarshal(value, &section); err != nil {
				l.addNamedError(path, fmt.Errorf("%.80s is not a mapping", value))
			}
			l.decode(path+".", section)
		}
	}
}
