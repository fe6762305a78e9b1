package manifest

import (
	"bytes"
	"iter"
)

// span is a run of whole lines of a file. A YAML parser's tree is some 30 times
// the size of its text, so a file is cut into spans of one object each.
type span struct {
	text []byte
	line int // the number of its first line
}

// cut starts a new span at each line for which starts is true.
func (s span) cut(starts func(line []byte) bool) iter.Seq[span] {
	return func(yield func(span) bool) {
		from, to, first, number := 0, 0, s.line, s.line
		for line := range bytes.Lines(s.text) {
			if starts(line) && to > from {
				if !yield(span{s.text[from:to], first}) {
					return
				}
				from, first = to, number
			}
			to += len(line)
			number++
		}
		if to > from {
			yield(span{s.text[from:], first})
		}
	}
}

// splitDocuments cuts before each "---", or before the directives that lead up to it.
func (s span) splitDocuments() iter.Seq[span] {
	inDirectives := false
	return s.cut(func(line []byte) bool {
		directive := hasToken(line, "%YAML") || hasToken(line, "%TAG")
		if !directive && !hasToken(line, "---") {
			return false
		}
		starts := !inDirectives
		inDirectives = directive
		return starts
	})
}

// listItems takes a document's block sequence "items" apart. Each item is a
// sequence of one, and rest is the document without them.
func (s span) listItems() (rest span, items []span) {
	rest.line = s.line
	topLevel := func(line []byte) bool { return !isBlank(line) && line[0] != ' ' && !hasToken(line, "-") }
	for entry := range s.cut(topLevel) {
		key, body, _ := bytes.Cut(entry.text, []byte{'\n'})
		after, isItems := bytes.CutPrefix(key, []byte("items:"))
		dash := findFirstDash(body)
		if !isItems || !isBlank(after) || dash == "" || items != nil {
			rest.text = append(rest.text, entry.text...)
			continue
		}
		for item := range (span{body, entry.line + 1}).cut(func(line []byte) bool { return hasToken(line, dash) }) {
			items = append(items, item)
		}
		rest.text = append(rest.text, "items:"...)
		rest.text = append(rest.text, bytes.Repeat([]byte{'\n'}, bytes.Count(entry.text, []byte{'\n'}))...)
	}
	return rest, items
}

// findFirstDash returns the indented dash with which a block sequence starts, or "".
func findFirstDash(text []byte) string {
	for line := range bytes.Lines(text) {
		if isBlank(line) {
			continue
		}
		if content := bytes.TrimLeft(line, " "); hasToken(content, "-") {
			return string(line[:len(line)-len(content)+1])
		}
		break
	}
	return ""
}

func hasToken(line []byte, token string) bool {
	rest, ok := bytes.CutPrefix(line, []byte(token))
	return ok && (len(rest) == 0 || rest[0] <= ' ')
}

func isBlank(line []byte) bool {
	line = bytes.TrimSpace(line)
	return len(line) == 0 || line[0] == '#'
}
