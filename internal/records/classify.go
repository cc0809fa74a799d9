package records

import (
	"path"
	"slices"
	"strings"
)

// Classify settles how to read what a folder or glob holds, which may be a data set or a tree of text.
//
// In a data set, files named as records make up at least half of the files or of the bytes. Each must then be
// sound, and the papers that come with it, such as README.md, are ignored. In a tree, a file that is named as
// records but does not start with one is a stray, and is read as text.
func (r *Reader) Classify(g Group) Group {
	if r.format == Text || !g.Files[0].Found {
		return g
	}
	var files, bytes int64 // Records less text.
	hasRecords := false
	for _, f := range g.Files {
		if isPaper(f) {
			continue
		}
		sign := int64(-1)
		if f.Format != Text {
			sign, hasRecords = 1, true
		}
		files += sign
		bytes += sign * f.Info.Size()
	}
	dataSet := hasRecords && (files >= 0 || bytes >= 0)
	out := Group{Ignored: slices.Clone(g.Ignored)}
	for _, f := range g.Files {
		if dataSet && isPaper(f) {
			out.Ignored = append(out.Ignored, f.Path)
			continue
		}
		if !dataSet && f.Format != Text && !r.startsWithRecord(f) {
			f.Format, f.Stray = Text, true
		}
		out.Files = append(out.Files, f)
	}
	return out
}

// isPaper reports whether the file describes a data set, or marks one as complete.
func isPaper(f File) bool {
	name := strings.ToLower(path.Base(f.Name))
	switch name {
	case "dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json", "_success":
		return true
	}
	switch ext := path.Ext(name); ext {
	case "", ".md", ".txt", ".rst":
		stem := strings.TrimSuffix(name, ext)
		return stem == "readme" || stem == "license" || stem == "licence"
	}
	return false
}

func (r *Reader) startsWithRecord(f File) bool {
	sound := false
	err := r.Read(f, nil, func(row Row) bool {
		rec, err := row.Decode()
		sound = err == nil && rec.Kind != Empty
		return err == nil && !sound
	})
	return err == nil && sound
}
