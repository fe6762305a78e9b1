package manifest

import (
	"bytes"
	"encoding/json"
	"reflect"
	"testing"
)

func addSeeds(f *testing.F) {
	web := service("web", 80)
	for _, text := range []string{
		join(web, slice, endpoints, node, cidr), list("", web, slice), list("  ", node, cidr),
		"\ufeff%YAML 1.1\r\n--- # one\r\n---\r\n" + web + "...\n", `{"apiVersion": "v1", "kind": "List", "items": [null]} {}`,
		"a: &a {b: [1, 0x2, 3.5, no, ~, 'é'], c: |\n  text\n}\nd: {<<: [*a], b: *a}\n", "items:\n- a: |\n    - b\n- - c\nkind: List\n",
	} {
		f.Add([]byte(text))
	}
}

func FuzzSplitLosesNothing(f *testing.F) {
	addSeeds(f)
	f.Fuzz(func(t *testing.T, text []byte) {
		var joined []byte
		for document := range (span{text, 1}).splitDocuments() {
			if expected := 1 + bytes.Count(joined, []byte{'\n'}); document.line != expected {
				t.Errorf("a document on line %d claims line %d", expected, document.line)
			}
			joined = append(joined, document.text...)
		}
		if !bytes.Equal(joined, text) {
			t.Errorf("the documents add up to %q", joined)
		}
	})
}

func FuzzYAMLBecomesJSON(f *testing.F) {
	addSeeds(f)
	f.Fuzz(func(t *testing.T, text []byte) {
		if data, err := (span{text, 1}).toJSON(); err == nil && !json.Valid(data) {
			t.Errorf("got %q", data)
		}
	})
}

// A second reading takes its objects from the cache of the first.
func FuzzRereadingGivesTheSameObjects(f *testing.F) {
	addSeeds(f)
	f.Fuzz(func(t *testing.T, text []byte) {
		first, remembered, firstErr := decodeFile("in.yaml", text, decodeOptions{nodeName: "here"}, nil)
		second, _, secondErr := decodeFile("in.yaml", text, decodeOptions{nodeName: "here"}, remembered)
		if (firstErr == nil) != (secondErr == nil) || firstErr == nil && !reflect.DeepEqual(first, second) {
			t.Errorf("first %v, %v; then %v, %v", first, firstErr, second, secondErr)
		}
	})
}
