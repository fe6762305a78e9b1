package manifest

import (
	"bytes"
	"context"
	"slices"

	"sluice/internal/model"
	"sluice/internal/source"
)

// maxSearchedNames is how many Service names are searched for in a document. For more, every document is decoded.
const maxSearchedNames = 100

// FetchDetails reads the files again, and decodes only the documents that have one of the Services' names.
// A file with an error contributes what could be decoded.
func (m *manifestSource) FetchDetails(ctx context.Context, query source.DetailsQuery) (source.Details, error) {
	options := decodeOptions{nodeName: m.options.nodeName, proxyName: m.options.proxyName, details: source.Details{}, isRelevant: func(text []byte) bool {
		return ctx.Err() == nil && (len(query.Services) > maxSearchedNames ||
			slices.ContainsFunc(query.Services, func(name model.Name) bool { return bytes.Contains(text, []byte(name.Name)) }))
	}}
	newLoader(m.path, options).scan(func(string) {})
	return options.details, ctx.Err()
}
