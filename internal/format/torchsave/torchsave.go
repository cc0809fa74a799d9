// Package torchsave finds the tensors in a file from torch.save: a zip archive, or the plain stream of PyTorch before 1.6.
//
// Such a file describes its contents in a pickle, which Python runs as a program. Here it is only read as data.
package torchsave

import (
	"archive/zip"
	"bytes"
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"strings"
)

const (
	maxPickleBytes = 100_000_000
	maxSteps       = 1 << 22 // a tensor takes about 30
	maxDepth       = 100
	maxName        = 1 << 10
	maxText        = maxName + 1
	maxDimensions  = 64
)

// A Tensor lies in the file that it was found in.
type Tensor struct {
	// Name joins with dots the keys and indices that lead to it. Within a module, it is that of the state_dict.
	Name string
	// DType is spelled as safetensors does.
	DType string
	Shape []int
	// Data has the elements in row-major order, however they are stored.
	Data io.ReaderAt
}

// Signature is how many of a file's first bytes Is needs.
const Signature = 32

const (
	zipMagic    = "PK\x03\x04"
	streamMagic = "\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"
	tarMagic    = "././@PaxHeader"
)

// Is reports whether a file begins as those of torch.save do.
func Is(start []byte) bool {
	return bytes.HasPrefix(start, []byte(zipMagic)) || bytes.HasPrefix(start, []byte(tarMagic)) ||
		bytes.HasPrefix(start, []byte{0x80}) && bytes.Contains(start, []byte(streamMagic))
}

// Read lists the tensors of a file, and reads none of their data. It passes over all other values.
func Read(file io.ReaderAt, size int64) ([]Tensor, error) {
	var first [1]byte
	if _, err := file.ReadAt(first[:], 0); err != nil {
		return nil, err
	}
	f := &finder{file: file, storages: map[string]extent{}, names: map[string]bool{}, room: 1<<30 + 256*size}
	read := f.readStream
	switch first[0] {
	case zipMagic[0]:
		read = f.readArchive
	case tarMagic[0]:
		return nil, errors.New("this is a tar archive, as PyTorch wrote before 0.2; load it there and save it again")
	}
	root, err := read(size)
	if err == nil {
		err = f.walk(root, nil)
	}
	if err == nil && len(f.tensors) == 0 {
		err = errors.New("it has no tensor in a dict, a list or a module")
	}
	return f.tensors, err
}

// An extent is some bytes of the file.
type extent struct{ offset, size int64 }

func (f *finder) readArchive(size int64) (any, error) {
	archive, err := zip.NewReader(f.file, size)
	if err != nil {
		return nil, fmt.Errorf("the archive is damaged or cut short: %w", err)
	}
	entries := map[string]*io.SectionReader{}
	for _, entry := range archive.File {
		_, name, _ := strings.Cut(entry.Name, "/") // all lie in one folder, of any name
		key, isStorage := strings.CutPrefix(name, "data/")
		if name == "constants.pkl" {
			return nil, errors.New("this is a TorchScript program; save its state_dict() instead")
		} else if !isStorage && name != "data.pkl" && name != "byteorder" {
			continue
		}
		offset, err := entry.DataOffset()
		switch {
		case err != nil || offset > size || entry.CompressedSize64 > uint64(size-offset):
			return nil, fmt.Errorf("the archive is damaged at %.99q", entry.Name)
		case entry.Method != zip.Store && entry.UncompressedSize64 > 0:
			return nil, fmt.Errorf("%.99q is compressed, which torch.save never does; unzip the archive and pack it again with zip -0 -r", entry.Name)
		case isStorage:
			f.storages[key] = extent{offset, int64(entry.CompressedSize64)}
		default:
			entries[name] = io.NewSectionReader(f.file, offset, int64(entry.CompressedSize64))
		}
	}
	if entries["data.pkl"] == nil {
		return nil, errors.New("this zip archive is not from torch.save, since it has no data.pkl; if it holds a model's files, unzip it")
	}
	if order := entries["byteorder"]; order != nil && order.Size() != int64(len("little")) {
		return nil, errBigEndian
	}
	return newUnpickler(entries["data.pkl"]).next()
}

var errBigEndian = errors.New("it was saved on a big-endian machine")

// readStream reads five pickles: a magic number, a version, the machine, the contents, and the keys of the storages. Those follow, each
// after its number of elements.
func (f *finder) readStream(size int64) (any, error) {
	u := newUnpickler(io.NewSectionReader(f.file, 0, size))
	var pickles [5]any
	elementBytes := map[string]int64{}
	for i := range pickles {
		var err error
		if pickles[i], err = u.next(); err != nil {
			return nil, err
		}
		for _, id := range u.references {
			key, _ := at(id, 2).(string)
			class, _ := at(id, 1).(global)
			elementBytes[key] = cmp.Or(elementBytes[key], storageTypes[class].bytes)
		}
	}
	if lookUp(pickles[2], "little_endian") == int64(0) {
		return nil, errBigEndian
	}
	offset := u.read
	for _, each := range elements(pickles[4]) {
		key, _ := each.(string)
		var word [8]byte
		_, err := f.file.ReadAt(word[:], offset)
		offset += int64(len(word))
		count, width := binary.LittleEndian.Uint64(word[:]), elementBytes[key]
		if width == 0 {
			return nil, fmt.Errorf("the storage %.99q is of an unknown type", key)
		} else if err != nil || count > uint64((size-offset)/width) {
			return nil, fmt.Errorf("the file is cut short within the storage %.99q", key)
		}
		f.storages[key] = extent{offset, int64(count) * width}
		offset += int64(count) * width
	}
	return pickles[3], nil
}
