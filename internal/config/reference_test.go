package config

import (
	"encoding/json"
	"flag"
	"fmt"
	"os"
	"strings"
	"testing"
)

var update = flag.Bool("update", false, "rewrite the table in docs/configuration.md")

func TestReferenceListsEverySetting(t *testing.T) {
	const path, head = "../../docs/configuration.md", "| Field | Flag | Default | Meaning |\n|---|---|---|---|\n"
	var table strings.Builder
	for _, s := range new(document).listSettings() {
		flag, fallback := "", ""
		if s.flag != "" {
			flag = "`--" + s.flag + "`"
		}
		if text, _ := json.Marshal(s.defaultValue); string(text) != "null" && string(text) != `""` {
			fallback = "`" + strings.Trim(string(text), `"`) + "`"
		}
		fmt.Fprintf(&table, "| `%s` | %s | %s | %s |\n", s.field, flag, fallback, s.usage)
	}
	page, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	before, rest, _ := strings.Cut(string(page), head)
	expected := before + head + table.String()
	if *update {
		err = os.WriteFile(path, []byte(expected), 0o644)
	} else if rest != table.String() {
		t.Errorf("%s is out of date; run go test ./internal/config -update", path)
	}
	if err != nil {
		t.Fatal(err)
	}
}
