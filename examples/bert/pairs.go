package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// pair is a text, such as a question, with the texts that belong to it and any that only seem to.
type pair struct {
	anchor               string
	positives, negatives []string
}

// readPairs also returns the names of the columns that it has passed over. asked is what the flag -columns lists, or nil.
func readPairs(path string, asked []string) (pairs []pair, unused []string, err error) {
	rows, err := readRows(path)
	if err != nil {
		return nil, nil, err
	}
	var names []string
	var places []int
	isUnused, negatives := map[string]bool{}, 0
	for i, r := range rows {
		switch {
		case (r.names == nil) != (rows[0].names == nil):
			err = errors.New("objects and lists are mixed")
		case r.names != nil && !slices.Equal(r.names, names):
			names = r.names
			places, err = pickColumns(names, asked)
		case i == 0:
			names, places, err = tableColumns(rows, asked)
		}
		if err == nil && (r.names != nil || !slices.Equal(r.words(), names)) { // files that were joined repeat their header
			pairs = append(pairs, pair{})
			err = pairs[len(pairs)-1].fill(r, places, max(len(rows[0].cells), len(r.names)))
			negatives += len(places) - 2
		}
		if err != nil {
			return nil, nil, fmt.Errorf("line %d: %w", r.line, err)
		}
		for at, name := range names {
			if !slices.Contains(places, at) {
				isUnused[name] = true
			}
		}
	}
	areNumbers := func(text func(p pair) string) bool {
		return !slices.ContainsFunc(pairs, func(p pair) bool {
			_, err := strconv.ParseFloat(strings.TrimSpace(text(p)), 64)
			return err != nil
		})
	}
	switch {
	case len(pairs) < 2:
		err = errors.New("it has fewer than two pairs")
	case len(asked) > 2 && negatives == 0:
		err = fmt.Errorf("it has none of the columns %q", asked[2:])
	case areNumbers(func(p pair) string { return p.anchor }) || areNumbers(func(p pair) string { return p.positives[0] }):
		err = errors.New("one of its columns has only numbers, where texts are needed; " + howToChoose)
	}
	return pairs, slices.Sorted(maps.Keys(isUnused)), err
}

var pythonList = regexp.MustCompile(`(?s)^\[(['"].*['"])?\]$`)

// fill takes the anchor, the positives and the negatives from those places of a row.
func (p *pair) fill(r row, places []int, width int) error {
	if slices.ContainsFunc(r.cells[min(width, len(r.cells)):], isFilled) {
		return fmt.Errorf("the row has more cells than the first, which has %d; a text with the separator in it needs quotes", width)
	}
	for role, at := range places {
		var texts []string
		for _, each := range r.listAt(at) {
			text, isText := each.(string)
			if !isText {
				return fmt.Errorf("%.40v is not a text", each)
			}
			if r.names == nil && pythonList.MatchString(text) {
				return fmt.Errorf("%.40q is a list as Python prints it; save the table with to_json(orient=\"records\", lines=True)", text)
			}
			texts = append(texts, text)
		}
		switch {
		case role > 1:
			p.negatives = append(p.negatives, texts...)
		case role == 1 && len(texts) > 0:
			p.positives = texts
		case len(texts) == 1:
			p.anchor = texts[0]
		default:
			return errors.New("a row needs one anchor and at least one positive")
		}
	}
	return nil
}

// listAt has the values in a cell, but for the empty ones. A table's cell may spell a list in JSON.
func (r row) listAt(at int) []any {
	if at >= len(r.cells) {
		return nil
	}
	list, isList := r.cells[at].([]any)
	if text, ok := r.cells[at].(string); ok && r.names == nil && pythonList.MatchString(text) {
		isList = json.Unmarshal([]byte(text), &list) == nil
	}
	if !isList {
		list = r.cells[at : at+1]
	}
	return slices.DeleteFunc(slices.Clone(list), func(each any) bool { return !isFilled(each) })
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
			anchor:    fmt.Sprintf("a %s %s by the %s", colour, animal, place),
			positives: []string{fmt.Sprintf("the %s has a %s, all %s", place, animal, colour)},
		})
	}
	return pairs
}
