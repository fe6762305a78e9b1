package terminal

import (
	"encoding/json"
	"io"

	"sigs.k8s.io/yaml"
)

// None fills a table's cell that has no value, as in kubectl.
const None = "<none>"

// Encode writes value to out in format, which is json or yaml.
func Encode(out io.Writer, format string, value any) error {
	if format == "json" {
		encoder := json.NewEncoder(out)
		encoder.SetIndent("", "  ")
		return encoder.Encode(value)
	}
	document, err := yaml.Marshal(value)
	if err == nil {
		_, err = out.Write(document)
	}
	return err
}
