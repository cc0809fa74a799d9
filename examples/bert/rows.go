package main

import (
	"encoding/csv"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"unicode/utf8"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// row is a line of a table, or a value of JSON.
type row struct {
	line  int
	cells []any    // strings, or in JSON any values
	names []string // of the cells, if they are an object's
}

// readRows leaves out the rows that are blank.
func readRows(path string) (rows []row, err error) {
	content, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	text, _, err := transform.String(unicode.BOMOverride(transform.Nop), string(content))
	if err != nil || !utf8.ValidString(text) || strings.Contains(text, "\x00") {
		return nil, errors.New("it is not text in UTF-8; save it so, as CSV, TSV or JSON")
	}
	text = strings.NewReplacer("\r\n", "\n", "\r", "\n", "\uFEFF", "").Replace(text)
	switch kind := strings.ToLower(filepath.Ext(path)); {
	case strings.Contains(kind, "json") || strings.HasPrefix(text, `{"`):
		rows, err = jsonRows(text)
	case kind == ".csv":
		rows, err = tableRows(text, ",;\t")
	default:
		rows, err = tableRows(text, "\t,;")
	}
	return slices.DeleteFunc(rows, func(r row) bool { return !slices.ContainsFunc(r.cells, isFilled) }), err
}

func isFilled(cell any) bool {
	text, isText := cell.(string)
	return cell != nil && (!isText || strings.TrimSpace(text) != "")
}

// tableRows parts cells by the first of the separators that the first line has.
func tableRows(text, separators string) (rows []row, err error) {
	first, _, _ := strings.Cut(strings.TrimLeft(text, " \n"), "\n")
	table := csv.NewReader(strings.NewReader(text))
	table.Comma = rune(separators[max(strings.IndexFunc(separators, func(r rune) bool { return strings.ContainsRune(first, r) }), 0)])
	table.FieldsPerRecord, table.TrimLeadingSpace = -1, table.Comma != '\t'
	for {
		cells, err := table.Read()
		switch {
		case errors.Is(err, io.EOF):
			return rows, nil
		case err != nil && table.Comma == '\t': // where there are tabs, quotes may be plain text
			rows = nil
			for i, line := range strings.Split(text, "\n") {
				rows = append(rows, rowOf(i+1, strings.Split(line, "\t")))
			}
			return rows, nil
		case err != nil:
			return nil, err
		}
		line, _ := table.FieldPos(0)
		rows = append(rows, rowOf(line, cells))
	}
}

func rowOf(line int, cells []string) row {
	r := row{line: line}
	for _, cell := range cells {
		r.cells = append(r.cells, cell)
	}
	return r
}

// jsonRows reads objects or lists, one after another or within one list.
func jsonRows(text string) (rows []row, err error) {
	values := json.NewDecoder(strings.NewReader(text))
	rest, isList := strings.CutPrefix(strings.TrimSpace(text), "[")
	if isList && !strings.HasPrefix(strings.TrimSpace(rest), `"`) {
		_, _ = values.Token() // that bracket
	} else {
		isList = false
	}
	line, counted := 1, 0
	advance := func() {
		at := len(text) - len(strings.TrimLeft(text[values.InputOffset():], ", \t\n"))
		line, counted = line+strings.Count(text[counted:at], "\n"), at
	}
	for advance(); values.More(); advance() {
		var value any
		if err := values.Decode(&value); err != nil {
			return nil, fmt.Errorf("line %d: %w", line, err)
		}
		r := row{line: line}
		if object, ok := value.(map[string]any); ok {
			r.names = slices.Sorted(maps.Keys(object))
			for _, name := range r.names {
				r.cells = append(r.cells, object[name])
			}
		} else if r.cells, ok = value.([]any); !ok {
			return nil, fmt.Errorf("line %d: a value must be an object or a list of texts", line)
		}
		rows = append(rows, r)
	}
	if rest := strings.TrimSpace(text[counted:]); isList && rest != "]" || !isList && rest != "" {
		return nil, fmt.Errorf("line %d: the JSON is cut short, or goes on after its end", line)
	}
	return rows, nil
}
