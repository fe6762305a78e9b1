package manifest

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strconv"

	"go.yaml.in/yaml/v3"
)

// maxDepth is far beyond any manifest, and ends an anchor that contains itself.
const maxDepth = 200

var errExpands = errors.New("the document is nested too deeply, or its aliases expand too far")

// kubectl reads YAML 1.1, in which these are booleans too.
var oldBooleans = map[string]bool{
	"y": true, "Y": true, "yes": true, "Yes": true, "YES": true, "on": true, "On": true, "ON": true,
	"n": false, "N": false, "no": false, "No": false, "NO": false, "off": false, "Off": false, "OFF": false,
}

// toJSON converts the YAML document in a span. sigs.k8s.io/yaml will not do: it
// drops text after the first node, expands long aliases without bound, and takes
// a key that overrides a merge for a duplicate.
func (s span) toJSON() ([]byte, error) {
	if len(s.text) > maxDocumentSize {
		return nil, fmt.Errorf("line %d: the document is larger than %d MiB", s.line, maxDocumentSize>>20)
	}
	if estimateNodeCount(s.text) > maxValues {
		return nil, fmt.Errorf("line %d: the document has %w", s.line, errTooManyValues)
	}
	data, err := yamlToJSON(s.text)
	if err != nil {
		// Once more at its place in the file, so that the error has the file's line numbers.
		_, err = yamlToJSON(append(bytes.Repeat([]byte{'\n'}, s.line-1), s.text...))
	}
	return data, err
}

// estimateNodeCount counts the indicators that can start a YAML node, without parsing text.
func estimateNodeCount(text []byte) (count int) {
	for i, char := range text {
		switch char {
		case ',', '[', '{':
			count++
		case '-', '?', ':':
			if i+1 == len(text) || text[i+1] <= ' ' {
				count++
			}
		}
	}
	return count
}

func yamlToJSON(text []byte) ([]byte, error) {
	var document, extra yaml.Node
	decoder := yaml.NewDecoder(bytes.NewReader(text))
	if err := decoder.Decode(&document); errors.Is(err, io.EOF) {
		return []byte("null"), nil
	} else if err != nil {
		return nil, err
	}
	if err := decoder.Decode(&extra); err == nil {
		return nil, fmt.Errorf("line %d: a document must start with a line of ---", extra.Line)
	} else if !errors.Is(err, io.EOF) {
		return nil, err
	}
	// Aliases may multiply a small document, but a file of many such must stay cheap too.
	w := jsonWriter{budget: min(2*maxDocumentSize, 100*len(text))}
	err := w.writeValue(document.Content[0], 0)
	return w.out, err
}

type jsonWriter struct {
	out    []byte
	budget int // roughly, the bytes that may still be produced
}

// visit charges for a node, and returns what it stands for.
func (w *jsonWriter) visit(n *yaml.Node, depth int) (*yaml.Node, error) {
	line := n.Line
	if n.Kind == yaml.AliasNode {
		n = n.Alias
	}
	w.budget -= len(n.Value) + 2
	if w.budget < 0 || depth > maxDepth {
		return nil, fmt.Errorf("line %d: %w", line, errExpands)
	}
	return n, nil
}

func (w *jsonWriter) writeValue(n *yaml.Node, depth int) error {
	n, err := w.visit(n, depth)
	if err != nil {
		return err
	}
	switch n.Kind {
	case yaml.MappingNode:
		w.out = append(w.out, '{')
		err = w.writeMembers(n, map[string]*yaml.Node{}, depth)
		w.writeEnd('}')
	case yaml.SequenceNode:
		w.out = append(w.out, '[')
		for _, item := range n.Content {
			if err := w.writeValue(item, depth+1); err != nil {
				return err
			}
			w.out = append(w.out, ',')
		}
		w.writeEnd(']')
	default:
		w.writeScalar(n)
	}
	return err
}

func (w *jsonWriter) writeEnd(bracket byte) {
	w.out = append(bytes.TrimSuffix(w.out, []byte{','}), bracket)
}

// writeMembers writes a mapping's own keys, then those that it merges with "<<".
// written holds the mapping that gave each key so far.
func (w *jsonWriter) writeMembers(n *yaml.Node, written map[string]*yaml.Node, depth int) error {
	var merged []*yaml.Node
	for i := 0; i < len(n.Content); i += 2 {
		key, err := w.visit(n.Content[i], depth)
		value := n.Content[i+1]
		switch {
		case err != nil:
			return err
		case key.Kind != yaml.ScalarNode:
			return fmt.Errorf("line %d: a key must be a string; is this a template?", key.Line)
		case key.Tag == "!!merge":
			merged = append(merged, value)
		case written[key.Value] == n:
			return fmt.Errorf("line %d: field %q is given twice; is a --- missing?", key.Line, key.Value)
		case written[key.Value] == nil:
			written[key.Value] = n
			w.writeQuoted(key.Value)
			w.out = append(w.out, ':')
			if err := w.writeValue(value, depth+1); err != nil {
				return err
			}
			w.out = append(w.out, ',')
		}
	}
	return w.writeMerged(merged, written, depth+1)
}

func (w *jsonWriter) writeMerged(sources []*yaml.Node, written map[string]*yaml.Node, depth int) error {
	for _, source := range sources {
		n, err := w.visit(source, depth)
		switch {
		case err != nil:
		case n.Kind == yaml.SequenceNode:
			err = w.writeMerged(n.Content, written, depth+1)
		case n.Kind == yaml.MappingNode:
			err = w.writeMembers(new(*n), written, depth) // a copy, since two merges may share a base
		default:
			err = fmt.Errorf("line %d: << takes a mapping or a list of them", source.Line)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (w *jsonWriter) writeScalar(n *yaml.Node) {
	if truth, ok := oldBooleans[n.Value]; ok && n.Style == 0 {
		w.out = strconv.AppendBool(w.out, truth)
		return
	}
	switch n.ShortTag() {
	case "!!null", "!!bool", "!!int", "!!float":
		var value any
		if n.Decode(&value) == nil {
			if data, err := json.Marshal(value); err == nil {
				w.out = append(w.out, data...)
				return
			}
		}
	}
	w.writeQuoted(n.Value)
}

func (w *jsonWriter) writeQuoted(text string) {
	data, _ := json.Marshal(text) // a string always encodes
	w.out = append(w.out, data...)
}
