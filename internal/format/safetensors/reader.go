package safetensors

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// The names of a model's weights in a Hugging Face folder.
const (
	ModelName = "model.safetensors"
	IndexName = "model.safetensors.index.json"
)

// The names that the weights of a model or an adapter may have, the preferred first.
var (
	ModelNames   = []string{ModelName, IndexName, "pytorch_model.bin", "pytorch_model.bin.index.json"}
	AdapterNames = []string{"adapter_model.safetensors", "adapter_model.bin"}
)

// A Reader gives access to the tensors of one file or of an indexed set. Many goroutines may read at once.
type Reader struct {
	tensors  []*Tensor
	byName   map[string]*Tensor
	metadata map[string]string
	files    []*os.File
}

// A Tensor is a tensor in an open file. Its Info must not be changed.
type Tensor struct {
	Info
	file   io.ReaderAt
	offset int64
}

// Open checks the headers at path and reads no data. path is a file from safetensors or torch.save, an index that ends in
// .json, or a folder with one of ModelNames in it.
func Open(path string) (*Reader, error) { return openNamed(path, ModelNames) }

// OpenAdapter is Open for a folder with one of AdapterNames in it.
func OpenAdapter(dir string) (*Reader, error) { return openNamed(dir, AdapterNames) }

func openNamed(path string, names []string) (*Reader, error) {
	path, err := findWeights(path, names)
	if err != nil {
		return nil, err
	}
	r := &Reader{byName: map[string]*Tensor{}, metadata: map[string]string{}}
	if strings.HasSuffix(path, ".json") {
		err = r.addIndex(path)
	} else {
		err = r.addFile(path)
	}
	if err != nil {
		return nil, errors.Join(err, r.Close())
	}
	return r, nil
}

func findWeights(path string, names []string) (string, error) {
	if stat, err := os.Stat(path); err != nil || !stat.IsDir() {
		return path, err
	}
	for _, name := range names {
		if _, err := os.Stat(filepath.Join(path, name)); !errors.Is(err, fs.ErrNotExist) {
			return filepath.Join(path, name), err
		}
	}
	var others []string
	for _, pattern := range []string{"*.safetensors*", "*.bin", "*.pt", "*.pth", "*.ckpt"} {
		found, _ := fs.Glob(os.DirFS(path), pattern) // the patterns are valid
		others = append(others, found...)
	}
	var hint string
	if len(others) > 0 {
		hint = fmt.Sprintf(", but has %q", others[:min(len(others), 3)])
	}
	return "", fmt.Errorf("%s has none of %s%s: %w", path, strings.Join(names, ", "), hint, fs.ErrNotExist)
}

// addIndex takes from an index only its list of files, as transformers does: published ones list tensors that no file holds.
func (r *Reader) addIndex(path string) error {
	index, err := ReadIndex(path)
	if err != nil {
		return err
	}
	for _, file := range index.Files() {
		if err := r.addFile(filepath.Join(filepath.Dir(path), file)); err != nil {
			return err
		}
	}
	return nil
}

func (r *Reader) addFile(path string) error {
	stat, err := os.Stat(path)
	if err != nil {
		return err
	}
	if !stat.Mode().IsRegular() {
		return fmt.Errorf("%s is not a regular file", path)
	}
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	r.files = append(r.files, file)
	tensors, metadata, err := readAny(file, stat.Size())
	if err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	maps.Copy(r.metadata, metadata)
	for _, t := range tensors {
		if r.byName[t.Name] != nil {
			return fmt.Errorf("%s holds tensor %q, and so does another file of the index", path, t.Name)
		}
		r.tensors, r.byName[t.Name] = append(r.tensors, t), t
	}
	return nil
}

// Tensors returns every tensor, in the order of their data.
func (r *Reader) Tensors() []*Tensor { return slices.Clone(r.tensors) }

// Tensor returns the tensor of that name, if there is one.
func (r *Reader) Tensor(name string) (*Tensor, bool) {
	t, ok := r.byName[name]
	return t, ok
}

// Metadata returns the free-form strings of the headers.
func (r *Reader) Metadata() map[string]string { return maps.Clone(r.metadata) }

// Close closes the files.
func (r *Reader) Close() error {
	var err error
	for _, file := range r.files {
		err = errors.Join(err, file.Close())
	}
	r.files = nil
	return err
}

// ReadRaw fills dst with the stored bytes of the elements from first on.
func (t *Tensor) ReadRaw(dst []byte, first int64) error {
	if err := t.checkRange(first, int64(len(dst))); err != nil {
		return err
	}
	if n, err := t.file.ReadAt(dst, t.offset+first*t.DType.Size()); n < len(dst) {
		if errors.Is(err, io.EOF) {
			err = errors.New("the file was cut short after it was opened")
		}
		return fmt.Errorf("reading tensor %q: %w", t.Name, err)
	}
	return nil
}

// ReadFloat32 fills dst with the elements from first on, which must be F32, F16 or BF16.
func (t *Tensor) ReadFloat32(dst []float32, first int64) error {
	size := t.DType.Size()
	if err := errors.Join(t.checkFloat(), t.checkRange(first, int64(len(dst))*size)); err != nil {
		return err
	}
	stored := Tail(dst, t.DType)
	if err := t.ReadRaw(stored, first); err != nil {
		return err
	}
	DecodeFloats(dst, stored, t.DType)
	return nil
}
