package manifest

import (
	"encoding/json"
	"errors"
	"fmt"
	"reflect"
	"strings"
	"time"

	"sluice/internal/source"

	kjson "sigs.k8s.io/json"
)

// unmarshal decodes as strictly as the API server. If tolerate is not nil, it is
// given the unknown fields that resemble no known one, which then are no error.
func unmarshal(data []byte, into any, tolerate func(path string)) error {
	problems, err := kjson.UnmarshalStrict(data, into)
	if wrong, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		return fmt.Errorf("%s: must be %s, not %s", wrong.Field, describeType(wrong.Type), wrong.Value)
	} else if wrong, ok := errors.AsType[*time.ParseError](err); ok {
		return fmt.Errorf("a timestamp, such as metadata.creationTimestamp, must be in RFC 3339 form, not %q", wrong.Value)
	} else if err != nil {
		return err
	}
	var texts []string
	for _, problem := range problems {
		text := problem.Error()
		if at, ok := errors.AsType[kjson.FieldError](problem); ok && strings.HasPrefix(text, "unknown") {
			if suggestion := suggestField(reflect.TypeOf(into), at.FieldPath()); suggestion != "" {
				text += fmt.Sprintf(" (did you mean %q?)", suggestion)
			} else if tolerate != nil {
				tolerate(at.FieldPath())
				continue
			}
		}
		texts = append(texts, text)
	}
	if len(texts) == 0 {
		return nil
	}
	return errors.New(strings.Join(texts[:min(len(texts), maxErrors)], ", "))
}

func describeType(t reflect.Type) string {
	switch t.Kind() {
	case reflect.String:
		return "a string"
	case reflect.Bool:
		return "true or false"
	case reflect.Slice:
		return "a list"
	case reflect.Struct, reflect.Map:
		return "a mapping"
	}
	return "a whole number (" + t.Kind().String() + ")"
}

// suggestField returns the field of t that the last step of an unknown path resembles, or "".
func suggestField(t reflect.Type, path string) string {
	for t.Kind() == reflect.Pointer || t.Kind() == reflect.Slice {
		t = t.Elem()
	}
	if t.Kind() != reflect.Struct {
		return ""
	}
	step, rest, nested := strings.Cut(path, ".")
	step, _, _ = strings.Cut(step, "[")
	for _, f := range reflect.VisibleFields(t) {
		name, _, _ := strings.Cut(f.Tag.Get("json"), ",")
		if nested && name == step {
			return suggestField(f.Type, rest)
		} else if !nested && name != "" && isSimilar(step, name) {
			return name
		}
	}
	return ""
}

// isSimilar reports whether a typed word is a known one but for case and one or two typos.
func isSimilar(typed, known string) bool {
	maxEdits := 1
	if len(known) > 6 {
		maxEdits = 2
	}
	return source.ComputeEditDistance(typed, known) <= maxEdits
}
