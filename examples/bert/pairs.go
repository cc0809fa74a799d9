package main

import (
	"encoding/csv"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"unicode/utf8"
)

// pair is two texts that belong together, such as a question and its answer.
type pair struct{ Anchor, Positive string }

// readPairs reads lines of JSON, or a table whose first row may name the columns anchor and positive.
func readPairs(path string) (pairs []pair, err error) {
	content, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	if !utf8.Valid(content) {
		return nil, fmt.Errorf("%s is not UTF-8", path)
	}
	text, kind := strings.TrimPrefix(string(content), "\uFEFF"), strings.ToLower(filepath.Ext(path))
	next := rowsOf(text, kind)
	for anchor, positive, columns := 0, 1, 2; ; {
		row, line, err := next()
		if errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return nil, fmt.Errorf("%s:%d: %w", path, line, err)
		}
		column := func(name string) int {
			return slices.IndexFunc(row, func(cell string) bool { return strings.EqualFold(strings.TrimSpace(cell), name) })
		}
		isText := func(cell string) bool { return strings.TrimSpace(cell) != "" }
		switch {
		case !slices.ContainsFunc(row, isText):
		case pairs == nil && min(column("anchor"), column("positive")) >= 0:
			anchor, positive, columns = column("anchor"), column("positive"), len(row)
		case len(row) <= max(anchor, positive) || !isText(row[anchor]) || !isText(row[positive]) || slices.ContainsFunc(row[min(columns, len(row)):], isText):
			return nil, fmt.Errorf("%s:%d: a row needs two texts, with a tab between them or in a .csv file a comma; "+
				"more columns need a first row that names an anchor and a positive", path, line)
		default:
			pairs = append(pairs, pair{row[anchor], row[positive]})
		}
	}
	if len(pairs) < 2 {
		return nil, fmt.Errorf("%s has fewer than two pairs", path)
	}
	return pairs, nil
}

// rowsOf returns a function that gives each row of a file with its line, and then io.EOF.
func rowsOf(text, extension string) func() (row []string, line int, err error) {
	if extension == ".csv" {
		table := csv.NewReader(strings.NewReader(text))
		table.FieldsPerRecord = -1
		return func() (row []string, line int, err error) {
			row, err = table.Read()
			if err == nil {
				line, _ = table.FieldPos(0)
			} else if fault, ok := errors.AsType[*csv.ParseError](err); ok {
				line, err = fault.StartLine, fault.Err
			}
			return row, line, err
		}
	}
	lines, done := strings.Split(text, "\n"), 0
	return func() ([]string, int, error) {
		if done == len(lines) {
			return nil, 0, io.EOF
		}
		line := strings.TrimSuffix(lines[done], "\r")
		done++
		if extension != ".jsonl" || strings.TrimSpace(line) == "" {
			return strings.Split(line, "\t"), done, nil
		}
		var p pair
		err := json.Unmarshal([]byte(line), &p)
		if err == nil && (p.Anchor == "" || p.Positive == "") {
			err = errors.New("a line needs an anchor and a positive")
		}
		return []string{p.Anchor, p.Positive}, done, err
	}
}

// makePairs describes things twice, in other words and another order.
func makePairs(count int) (pairs []pair) {
	colours := strings.Fields("red green blue black white pink grey brown")
	animals := strings.Fields("cat dog fox owl hen yak bee elk")
	places := strings.Fields("barn wood lake hill cave town farm moor")
	random := rand.New(rand.NewPCG(1, 2))
	for range count {
		colour, animal, place := colours[random.IntN(8)], animals[random.IntN(8)], places[random.IntN(8)]
		pairs = append(pairs, pair{
			fmt.Sprintf("a %s %s by the %s", colour, animal, place), fmt.Sprintf("the %s has a %s, all %s", place, animal, colour),
		})
	}
	return pairs
}
