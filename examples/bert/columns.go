package main

import (
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// The names by which columns are known, in lower case and with nothing but letters and digits.
var (
	anchorName   = regexp.MustCompile(`^(anchor|query|question|prompt|premise|(sentence|sent|text|question)[1a])s?$`)
	positiveName = regexp.MustCompile(`^(pos|positive|answer|response|completion|chosen|passage|document|context|(sentence|sent|text|question)[2b])s?$`)
	negativeName = regexp.MustCompile(`^((hard)?neg(ative)?(text|passage|answer)?|rejected)s?\d*$`)
	// Such a column may say that a row's texts do not belong together, or are not for training.
	verdictName = regexp.MustCompile(`label|score|similar|relevan|duplicate|match|correct|rating|weight|^split$`)

	punctuation = regexp.MustCompile(`[^\pL\pN]`)
	// nameLike matches up to four words that do not end as a sentence does.
	nameLike = regexp.MustCompile(`^\s*([^\s.?!。？！]{1,24} ){0,3}[^\s?!。？！]{0,23}[^\s.?!。？！]\s*$`)
)

func plainName(name string) string { return punctuation.ReplaceAllString(strings.ToLower(name), "") }

const howToChoose = "name the columns of the anchor, the positive and any negatives, as in -columns question,answer; " +
	"or number them, as in -columns 1,2, if the first row is a pair"

// pickColumns returns the places of the anchor, the positive and any negatives among some names.
func pickColumns(names, asked []string) (places []int, err error) {
	where := func(suits func(string) bool) (found []int) {
		for i, name := range names {
			if suits(plainName(name)) {
				found = append(found, i)
			}
		}
		return found
	}
	if asked != nil {
		for i, name := range asked {
			found := where(func(each string) bool { return each == plainName(name) })
			if len(found) > 1 || len(found) == 0 && i < 2 {
				return nil, fmt.Errorf("%d of the columns %.40q are called %q", len(found), names, name)
			}
			places = append(places, found...)
		}
		return places, nil
	}
	if found := where(verdictName.MatchString); found != nil {
		return nil, fmt.Errorf("this program takes every row for a true pair, but the column %.40q may say otherwise; "+
			"keep only the true ones, and then %s", names[found[0]], howToChoose)
	}
	for role, pattern := range []*regexp.Regexp{anchorName, positiveName} {
		plainest := []string{"anchor", "positive"}[role]
		found := where(func(name string) bool { return name == plainest })
		if found == nil {
			found = where(pattern.MatchString)
		}
		if len(found) != 1 {
			return nil, fmt.Errorf("it is unclear which of the columns %.40q has the %s; %s", names, plainest, howToChoose)
		}
		places = append(places, found[0])
	}
	return append(places, where(negativeName.MatchString)...), nil
}

// tableColumns settles from a table's first row what its columns are. Without a header it returns no names.
func tableColumns(rows []row, asked []string) (names []string, places []int, err error) {
	for _, each := range asked {
		if n, err := strconv.Atoi(each); err == nil && n > 0 {
			places = append(places, n-1)
		}
	}
	if asked != nil && len(places) == len(asked) {
		return nil, places, nil
	}
	names = rows[0].words()
	isKnown := func(name string) bool {
		return anchorName.MatchString(plainName(name)) || positiveName.MatchString(plainName(name))
	}
	isHeader := func(r row) bool {
		return !slices.ContainsFunc(r.words(), func(name string) bool { return !isKnown(name) })
	}
	switch {
	case len(names) < 2:
		return nil, nil, fmt.Errorf("the first row must be a header or a pair, with a tab, a comma or a semicolon between its cells, not %.40q", names)
	case asked != nil || slices.ContainsFunc(names, isKnown):
		places, err = pickColumns(names, asked)
		return names, places, err
	case len(names) > 2:
		return nil, nil, fmt.Errorf("it is unclear what the %d columns %.40q are; %s", len(names), names, howToChoose)
	case slices.ContainsFunc(rows, isHeader):
		return nil, nil, fmt.Errorf("the header must be the first row, but is on line %d", rows[slices.IndexFunc(rows, isHeader)].line)
	case rows[0].couldBeHeader():
		return nil, nil, fmt.Errorf("%q may be a header or a pair; %s", names, howToChoose)
	}
	return nil, []int{0, 1}, nil
}

// words has the cells as texts, without the empty ones at the end.
func (r row) words() (cells []string) {
	for _, cell := range r.cells {
		cells = append(cells, fmt.Sprint(cell))
	}
	for !isFilled(r.cells[len(cells)-1]) {
		cells = cells[:len(cells)-1]
	}
	return cells
}

func (r row) couldBeHeader() bool {
	return !slices.ContainsFunc(r.words(), func(cell string) bool { return cell != "" && !nameLike.MatchString(cell) })
}
