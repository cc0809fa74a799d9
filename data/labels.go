package data

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/sherd-ml/sherd/internal/dataset"
	"github.com/sherd-ml/sherd/internal/format/records"
)

// A store numbers its labels as it meets them. A Dataset maps those numbers to classes, which other data or a model may decide.

const maxClasses = 1 << 12

func (e *encoder) addLabelled(out *encoded, place records.Place, rec records.Record) (err error) {
	var x example
	switch {
	case rec.Label == "":
		return place.Errorf("", "want labelled examples, in rows such as %s", records.LabelForm)
	case rec.Starts != nil:
		return place.Errorf(rec.Field, "the row packs several examples, but has one label")
	case rec.Kind == records.Chat:
		examples, err := e.chat(out, place, rec)
		if err != nil {
			return err
		}
		x.tokens = examples[len(examples)-1].tokens
	default:
		x.tokens, err = e.wholeText(place, rec)
	}
	if err = cmp.Or(err, e.checkIDs(place, rec, x)); err != nil {
		return err
	}
	n := min(len(x.tokens), e.seq)
	if n == 0 {
		return e.add(out, place, records.Record{Kind: records.Empty})
	}
	out.stats.noteLength(len(x.tokens), place)
	if n < len(x.tokens) {
		out.stats.Truncated++
	}
	e.store(out, x.tokens[:n], scoredAtEnd(n, 0))
	out.labels = append(out.labels, label{rec.Label, place.String()})
	e.list(out, place, dataset.Item{Label: rec.Label, Cut: n < len(x.tokens), Parts: []dataset.Part{{IDs: x.tokens[:n], Labels: scoredAtEnd(n, NoTarget)}}})
	return nil
}

// A label is the name of a class, and a row that has it.
type label struct{ Name, Place string }

// numberLabels writes each example's label as its last target.
func (w *writer) numberLabels(out *encoded) error {
	end := 0
	for i, l := range out.labels {
		number, known := w.labelNumbers[l.Name]
		if !known {
			if len(w.Labels) == maxClasses {
				return fmt.Errorf("%s: the label %q is past the limit of %d classes", l.Place, l.Name, maxClasses)
			}
			number = int32(len(w.Labels))
			w.labelNumbers[l.Name], w.Labels = number, append(w.Labels, l)
			fmt.Fprintf(w.content, "%q", l.Name)
		}
		end += 2 * out.lengths[i] * w.Width
		copy(out.examples[end-w.Width:], appendIDs(nil, []int32{number}, w.Width))
	}
	return nil
}

// Classes names those of Labelled data, in the order of their numbers. If all labels are whole numbers from 0 to 4095, each is its
// own number. Otherwise they are sorted.
func (d *Dataset) Classes() (names []string) {
	for _, set := range d.plain() {
		for _, l := range set.store.Labels {
			names = append(names, l.Name)
		}
	}
	slices.SortFunc(names, func(a, b string) int {
		x, _ := strconv.Atoi(a)
		y, _ := strconv.Atoi(b)
		return cmp.Or(cmp.Compare(x, y), strings.Compare(a, b))
	})
	if names == nil || slices.ContainsFunc(names, func(name string) bool { return asIndex(name, maxClasses) < 0 }) {
		return slices.Compact(names)
	}
	names = make([]string, asIndex(names[len(names)-1], maxClasses)+1)
	for i := range names {
		names[i] = strconv.Itoa(i)
	}
	return names
}

// asIndex is -1 unless a name spells a number below a count.
func asIndex(name string, count int) int {
	if i, err := strconv.Atoi(name); err == nil && i >= 0 && i < count && strconv.Itoa(i) == name {
		return i
	}
	return -1
}

// SetClasses numbers the labels by a list of classes, before the data is read. A label is the name of one or, unless some
// names are numbers, its number.
func (internals) SetClasses(d *Dataset, names []string) error {
	byNumber := !slices.ContainsFunc(names, func(name string) bool { return asIndex(name, maxClasses) >= 0 })
	for _, set := range d.plain() {
		set.classes = nil
		for _, l := range set.store.Labels {
			class := slices.Index(names, l.Name)
			if class < 0 && (l.Name == "true" || l.Name == "false") { // which were read in any case
				class = slices.IndexFunc(names, func(name string) bool { return strings.EqualFold(name, l.Name) })
			}
			if class < 0 && byNumber {
				class = asIndex(l.Name, len(names))
			}
			if class < 0 {
				return fmt.Errorf("%s: the label %q is none of the %d classes, which start with %q", l.Place, l.Name, len(names), names[:min(len(names), 8)])
			}
			set.classes = append(set.classes, int32(class))
		}
	}
	return nil
}

// DoubtsOfClasses describes those of [Dataset.Classes] that look like slips in the data.
func (internals) DoubtsOfClasses(d *Dataset) (doubts []string) {
	classes, met, byLetters := d.Classes(), map[string]bool{}, map[string]label{}
	for _, set := range d.plain() {
		for _, l := range set.store.Labels {
			if met[l.Name] {
				continue
			}
			if (l.Name == "-1" || l.Name == "-100") && slices.Contains(classes, "0") {
				doubts = append(doubts, fmt.Sprintf("%s: the label %s is a class like the others, and moves their numbers up; "+
					"if it marks rows that have no label, remove those", l.Place, l.Name))
			}
			if twin, has := byLetters[strings.ToLower(l.Name)]; has {
				doubts = append(doubts, fmt.Sprintf("%s: the label %q is another class than %q (%s)", l.Place, l.Name, twin.Name, twin.Place))
			}
			met[l.Name], byLetters[strings.ToLower(l.Name)] = true, l
		}
	}
	if i := slices.IndexFunc(classes, func(name string) bool { return !met[name] }); i >= 0 {
		doubts = append(doubts, fmt.Sprintf("classes are numbered from 0 to %d, but only %d have examples; the first with none is %s", len(classes)-1, len(met), classes[i]))
	}
	return doubts[:min(len(doubts), 5)]
}
