package manifest

import (
	"bytes"
	"cmp"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strings"

	"sluice/internal/source"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
	kjson "sigs.k8s.io/json"
)

// The limits on input.
const (
	maxFileSize     = 128 << 20
	maxDocumentSize = 4 << 20 // of YAML, or of one item of a List
	maxEntries      = 100_000 // files and directories
	maxErrors       = 10      // reported for one file, or one object
	// maxValues bounds the memory for one object, since a value of 3 bytes can decode to several hundred.
	maxValues = 250_000
)

var errTooManyValues = fmt.Errorf("more than %d fields and list items", maxValues)

// decodeCache holds the objects that each piece of a file gave, by the piece's digest,
// so that an edit to a large file costs little more than reading it.
type decodeCache map[[sha256.Size]byte][]*object

// decodeOptions apply to every file of a source. A proxy sets only nodeName and proxyName.
type decodeOptions struct {
	nodeName, proxyName string

	defaultNamespace string                 // for an object without one; "default" if empty
	placeholders     *placeholders          // unless nil, it assigns what an API server would
	details          source.Details         // unless nil, it gathers those of each Service
	isRelevant       func(text []byte) bool // unless nil, other documents and list items are skipped
}

// decoder turns one file into objects.
type decoder struct {
	decodeOptions
	path                 string
	previousCache, cache decodeCache
	objects              []*object
	errs                 []error
}

// header is what tells objects apart.
type header struct {
	APIVersion string `json:"apiVersion"`
	Kind       string `json:"kind"`
	Metadata   struct {
		Name            string `json:"name"`
		Namespace       string `json:"namespace"`
		UID             string `json:"uid"`
		ResourceVersion string `json:"resourceVersion"`
	} `json:"metadata"`
	Items json.RawMessage `json:"items"`
}

// decodeFile reads a file's content. before is the cache of an earlier version, or nil.
func decodeFile(path string, data []byte, options decodeOptions, before decodeCache) ([]*object, decodeCache, error) {
	text, _, err := transform.Bytes(unicode.BOMOverride(transform.Nop), data)
	if err != nil {
		return nil, nil, fmt.Errorf("%s: %w", path, err)
	}
	if bytes.IndexByte(text, '\r') >= 0 {
		text = bytes.ReplaceAll(bytes.ReplaceAll(text, []byte("\r\n"), []byte("\n")), []byte("\r"), []byte("\n"))
	}
	d := &decoder{path: path, decodeOptions: options, previousCache: before, cache: decodeCache{}}
	for document := range (span{text, 1}).splitDocuments() {
		d.decodeDocument(document)
	}
	return d.objects, d.cache, errors.Join(d.errs...)
}

func (d *decoder) addError(err error) {
	if len(d.errs) < maxErrors {
		d.errs = append(d.errs, fmt.Errorf("%s: %w", d.path, err))
	}
}

// decodeCached runs read, unless the same text in the same kind of list has been read before.
func (d *decoder) decodeCached(text []byte, list *header, read func()) {
	if len(d.errs) >= maxErrors || d.isRelevant != nil && !d.isRelevant(text) {
		return
	}
	digest := sha256.Sum256(text)
	digest = sha256.Sum256(append(digest[:], list.APIVersion+" "+list.Kind...))
	objects, known := d.previousCache[digest]
	if known {
		d.objects = append(d.objects, objects...)
	} else {
		start := len(d.objects)
		read()
		objects = append(objects, d.objects[start:]...)
	}
	if len(d.errs) == 0 {
		d.cache[digest] = objects
	}
}

func (d *decoder) decodeDocument(s span) {
	if d.decodeJSONStream(s) || d.decodeBlockList(s) {
		return
	}
	d.decodeCached(s.text, &header{}, func() {
		if data, err := s.toJSON(); err != nil {
			d.addError(err)
		} else {
			d.decodeObject(data, &header{}, s.line)
		}
	})
}

// decodeJSONStream reads a document that consists of JSON objects, and reports whether it did.
func (d *decoder) decodeJSONStream(s span) bool {
	if rest, marked := bytes.CutPrefix(s.text, []byte("---\n")); marked { // YAML lacks some of JSON's escapes
		s.text = rest
	}
	if !bytes.HasPrefix(bytes.TrimSpace(s.text), []byte{'{'}) {
		return false
	}
	if json.Valid(s.text) {
		d.decodeObject(bytes.TrimSpace(s.text), &header{}, s.line)
		return true
	}
	var values []json.RawMessage
	for stream := json.NewDecoder(bytes.NewReader(s.text)); ; {
		var value json.RawMessage
		err := stream.Decode(&value)
		if errors.Is(err, io.EOF) {
			break
		}
		if err != nil && len(s.text) <= maxDocumentSize {
			return false // YAML's flow style, or an error to which its parser gives a line
		} else if err != nil {
			d.addError(fmt.Errorf("invalid JSON: %w", err))
			return true
		}
		values = append(values, value)
	}
	for _, value := range values {
		d.decodeCached(value, &header{}, func() { d.decodeObject(value, &header{}, s.line) })
	}
	return true
}

// decodeBlockList reads a YAML list item by item, and reports whether the document is one.
func (d *decoder) decodeBlockList(s span) bool {
	sharesAnchors := len(s.text) <= maxDocumentSize && bytes.Contains(s.text, []byte(" &"))
	if sharesAnchors || !bytes.Contains(s.text, []byte("items:")) {
		return false
	}
	rest, items := s.listItems()
	var list header
	data, err := rest.toJSON()
	if items == nil || err != nil || kjson.UnmarshalCaseSensitivePreserveInts(data, &list) != nil || !strings.HasSuffix(list.Kind, "List") {
		return false
	}
	if !d.validateList(data, &list, s.line) {
		return true
	}
	for _, item := range items {
		d.decodeCached(item.text, &list, func() {
			if data, err := item.toJSON(); err != nil {
				d.addError(err)
			} else {
				d.decodeItems(data, &list, item.line)
			}
		})
	}
	return true
}

// validateList checks a list's own fields, and reports whether its items are to be read.
func (d *decoder) validateList(data []byte, list *header, line int) bool {
	var err error
	if list.Kind != "List" {
		var k *kind
		k, err = findKind(list.APIVersion, strings.TrimSuffix(list.Kind, "List"))
		if k == nil && err == nil {
			return false
		}
	}
	if err == nil {
		err = unmarshal(data, &listFields{}, nil)
	}
	if err != nil {
		d.addError(fmt.Errorf("line %d: %q: %w", line, list.Kind, err))
	}
	return err == nil
}

type listFields struct {
	APIVersion ignoredValue `json:"apiVersion"`
	Kind       ignoredValue `json:"kind"`
	Metadata   ignoredValue `json:"metadata"`
	Items      ignoredValue `json:"items"`
}

// ignoredValue takes any value.
type ignoredValue struct{}

func (*ignoredValue) UnmarshalJSON([]byte) error { return nil }

func (d *decoder) decodeItems(data []byte, list *header, line int) {
	var items []json.RawMessage
	if len(data) > 0 && json.Unmarshal(data, &items) != nil {
		d.addError(fmt.Errorf("line %d: %s: items: must be a list", line, list.Kind))
	}
	for _, item := range items {
		d.decodeCached(item, list, func() { d.decodeObject(item, list, line) })
	}
}

// decodeObject reads a JSON value. The items of a typed list take their kind from it.
func (d *decoder) decodeObject(data []byte, list *header, line int) {
	if string(data) == "null" {
		return
	}
	if data[0] != '{' {
		d.addError(fmt.Errorf("line %d: not a Kubernetes object, which has an apiVersion and a kind", line))
		return
	}
	var h header
	_ = kjson.UnmarshalCaseSensitivePreserveInts(data, &h) // the object's own type reports wrong types
	if itemKind := strings.TrimSuffix(list.Kind, "List"); itemKind != "" {
		h.APIVersion, h.Kind = cmp.Or(h.APIVersion, list.APIVersion), cmp.Or(h.Kind, itemKind)
	}
	if strings.HasSuffix(h.Kind, "List") {
		if list.Kind != "" && len(data) > maxDocumentSize {
			d.addError(fmt.Errorf("line %d: a list within a list is larger than %d MiB", line, maxDocumentSize>>20))
		} else if d.validateList(data, &h, line) {
			d.decodeItems(h.Items, &h, line)
		}
		return
	}
	k, err := findKind(h.APIVersion, h.Kind)
	if err != nil {
		d.addError(fmt.Errorf("line %d: object %q: %w", line, h.Metadata.Name, err))
	} else if k != nil {
		d.convertObject(k, data, &h, line)
	}
}

func (d *decoder) convertObject(k *kind, data []byte, h *header, line int) {
	o := &object{id: id{kind: h.Kind}}
	o.name.Name = h.Metadata.Name
	if k.namespaced {
		o.name.Namespace = cmp.Or(h.Metadata.Namespace, d.defaultNamespace, "default")
	}
	c := &validator{path: d.path, object: o, decodeOptions: d.decodeOptions, fromAPIServer: h.Metadata.UID != "" || h.Metadata.ResourceVersion != ""}
	switch {
	case len(data) > 2*maxDocumentSize:
		c.errs = append(c.errs, fmt.Errorf("larger than %d MiB", 2*maxDocumentSize>>20))
	case bytes.Count(data, []byte{','}) > maxValues:
		c.errs = append(c.errs, errTooManyValues)
	default:
		k.convert(c, data)
	}
	for _, err := range c.errs {
		d.addError(fmt.Errorf("line %d: %s: %w", line, o.id, err))
	}
	d.objects = append(d.objects, o)
}
