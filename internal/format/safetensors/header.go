package safetensors

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"unicode/utf8"
)

const (
	lengthSize    = 8
	maxHeaderSize = 100_000_000 // the format's own limit
	maxEntrySize  = 64 << 10
	maxDimensions = 64
	maxDataSize   = 1 << 60
	metadataKey   = "__metadata__"
)

// An entry is a tensor as the header describes it. Offsets count from the end of the header.
type entry struct {
	DType   DType   `json:"dtype"`
	Shape   []int   `json:"shape"`
	Offsets []int64 `json:"data_offsets"`
}

// readHeader returns the tensors of a file in the order of their data, which they must cover exactly.
func readHeader(file io.ReaderAt, size int64) ([]*Tensor, map[string]string, error) {
	var prefix [lengthSize]byte
	if size < lengthSize {
		return nil, nil, fmt.Errorf("%d bytes are too few for a safetensors file", size)
	}
	if _, err := file.ReadAt(prefix[:], 0); err != nil {
		return nil, nil, err
	}
	length := binary.LittleEndian.Uint64(prefix[:])
	switch {
	case string(prefix[:]) == "version ":
		return nil, nil, errors.New("this is a Git LFS pointer, not the file; run `git lfs pull`")
	case length > maxHeaderSize:
		return nil, nil, fmt.Errorf("not a file from safetensors or torch.save: its header would be %d bytes, and the limit is %d", length, maxHeaderSize)
	case int64(length) > size-lengthSize:
		return nil, nil, fmt.Errorf("the file is cut short: it has %d bytes, and its header alone needs %d", size, lengthSize+length)
	}
	header := make([]byte, length)
	if _, err := io.ReadFull(io.NewSectionReader(file, lengthSize, int64(length)), header); err != nil {
		return nil, nil, err
	}
	tensors, metadata, err := parseHeader(header)
	if err != nil {
		return nil, nil, fmt.Errorf("header: %w", err)
	}
	slices.SortStableFunc(tensors, func(a, b *Tensor) int {
		return cmp.Or(cmp.Compare(a.offset, b.offset), cmp.Compare(a.Bytes(), b.Bytes()))
	})
	dataStart := lengthSize + int64(length)
	end := dataStart
	for i, t := range tensors {
		t.file, t.offset = file, dataStart+t.offset
		switch {
		case t.offset < end:
			return nil, nil, fmt.Errorf("tensor %q overlaps %q", t.Name, tensors[i-1].Name)
		case t.offset > end:
			return nil, nil, fmt.Errorf("%d bytes before tensor %q belong to no tensor", t.offset-end, t.Name)
		}
		end += t.Bytes()
		if end > size {
			return nil, nil, fmt.Errorf("the file is cut short: it has %d bytes, and tensor %q ends at %d", size, t.Name, end)
		}
	}
	if end < size {
		return nil, nil, fmt.Errorf("the last %d bytes belong to no tensor", size-end)
	}
	return tensors, metadata, nil
}

// parseHeader goes key by key, since decoding into a map would hide a name that stands twice.
func parseHeader(header []byte) (tensors []*Tensor, metadata map[string]string, err error) {
	if !utf8.Valid(header) || !json.Valid(header) {
		return nil, nil, errors.New("it is not JSON in UTF-8")
	}
	decoder := json.NewDecoder(bytes.NewReader(header))
	if first, _ := decoder.Token(); first != json.Delim('{') {
		return nil, nil, errors.New("it is not a JSON object")
	}
	seen := map[string]bool{}
	for decoder.More() {
		key, err := decoder.Token()
		if err != nil {
			return nil, nil, err
		}
		name, _ := key.(string)
		if seen[name] {
			return nil, nil, fmt.Errorf("the name %q stands twice", name)
		}
		seen[name] = true
		if name == metadataKey {
			if err := decoder.Decode(&metadata); err != nil {
				return nil, nil, fmt.Errorf("%s: %w", name, err)
			}
			continue
		}
		var raw json.RawMessage
		if err := decoder.Decode(&raw); err != nil {
			return nil, nil, err
		}
		t, err := parseEntry(name, raw)
		if err != nil {
			return nil, nil, err
		}
		tensors = append(tensors, t)
	}
	return tensors, metadata, nil
}

func parseEntry(name string, raw []byte) (*Tensor, error) {
	if len(raw) > maxEntrySize {
		return nil, fmt.Errorf("tensor %q: its description is longer than %d bytes", name, maxEntrySize)
	}
	var e entry
	if err := json.Unmarshal(raw, &e); err != nil {
		return nil, fmt.Errorf("tensor %q: %w", name, err)
	}
	if e.Shape == nil || len(e.Offsets) != 2 {
		return nil, fmt.Errorf("tensor %q needs a shape and two data_offsets", name)
	}
	t := &Tensor{Info: Info{name, e.DType, e.Shape}, offset: e.Offsets[0]}
	if err := t.validate(); err != nil {
		return nil, err
	}
	if t.offset < 0 || t.offset > maxDataSize || e.Offsets[1] != t.offset+t.Bytes() {
		return nil, fmt.Errorf("tensor %q: %s %v takes %d bytes, but its data_offsets are %v", name, t.DType, t.Shape, t.Bytes(), e.Offsets)
	}
	return t, nil
}

// encodeHeader returns all that precedes the data of tensors, which are laid out in the order given.
func encodeHeader(tensors []Info, metadata map[string]string) ([]byte, error) {
	entries := map[string]any{}
	if len(metadata) > 0 {
		entries[metadataKey] = metadata
	}
	var end int64
	for _, t := range tensors {
		if err := t.validate(); err != nil {
			return nil, err
		}
		if entries[t.Name] != nil || t.Name == metadataKey || !utf8.ValidString(t.Name) {
			return nil, fmt.Errorf("the tensor name %q is taken, or is not UTF-8", t.Name)
		}
		entries[t.Name] = entry{t.DType, append([]int{}, t.Shape...), []int64{end, end + t.Bytes()}}
		end += t.Bytes()
		if end > maxDataSize {
			return nil, errors.New("the tensors are too large for one file")
		}
	}
	header, err := json.Marshal(entries)
	if err != nil {
		return nil, err
	}
	header = append(header, bytes.Repeat([]byte{' '}, -len(header)&7)...) // aligns the data
	if len(header) > maxHeaderSize {
		return nil, fmt.Errorf("the header would be %d bytes, and the limit is %d", len(header), maxHeaderSize)
	}
	return append(binary.LittleEndian.AppendUint64(nil, uint64(len(header))), header...), nil
}
