package safetensors

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"errors"
	"math"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/sherd-ml/sherd/internal/testing/testenv"
)

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantError(t *testing.T, err error, part string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), part) {
		t.Errorf("got %v, want an error with %q", err, part)
	}
}

func open(t *testing.T, path string) *Reader {
	r, err := Open(path)
	check(t, err)
	t.Cleanup(func() { check(t, r.Close()) })
	return r
}

func floats(t *testing.T, r *Reader, name string, first, count int64) []float32 {
	tensor, _ := r.Tensor(name)
	values := make([]float32, count)
	check(t, tensor.ReadFloat32(values, first))
	return values
}

func sameBits(a, b float32) bool { return math.Float32bits(a) == math.Float32bits(b) }

func TestReadsWhatPyTorchWrote(t *testing.T) {
	r := open(t, "testdata")
	if len(r.Tensors()) != 7 || r.Metadata()["format"] != "pt" {
		t.Fatalf("%d tensors, metadata %v", len(r.Tensors()), r.Metadata())
	}
	for _, name := range []string{"f16", "bf16"} {
		want := floats(t, r, name+".widened", 0, 300)
		for _, part := range [][2]int64{{0, 300}, {7, 100}, {299, 300}, {300, 300}} {
			if got := floats(t, r, name, part[0], part[1]-part[0]); !slices.EqualFunc(got, want[part[0]:part[1]], sameBits) {
				t.Errorf("%s%v differs from PyTorch's", name, part)
			}
		}
	}
	scalar, _ := r.Tensor("scalar")
	raw := make([]byte, 8)
	check(t, scalar.ReadRaw(raw, 0))
	if raw[0] != 7 || len(scalar.Shape) != 0 {
		t.Errorf("the scalar is %v with shape %v", raw, scalar.Shape)
	}
	wantError(t, scalar.ReadFloat32(make([]float32, 1), 0), "I64")
	wantError(t, scalar.ReadRaw(raw[:3], 0), "whole")
	for _, first := range []int64{-1, 1, math.MaxInt64} {
		wantError(t, scalar.ReadRaw(raw, first), "outside")
	}
}

func TestRoundsAsPyTorchDoes(t *testing.T) {
	r := open(t, "testdata/first.safetensors")
	var infos []Info
	for _, tensor := range r.Tensors() {
		infos = append(infos, tensor.Info)
	}
	var file bytes.Buffer
	w, err := NewWriter(&file, infos, nil)
	check(t, err)
	for _, info := range infos {
		check(t, w.WriteFloat32(info.Name, 0, floats(t, r, "f32", 0, 300)))
	}
	check(t, w.Finish())
	want, err := os.ReadFile("testdata/first.safetensors")
	check(t, err)
	if !bytes.HasSuffix(file.Bytes(), want[r.Tensors()[0].offset:]) {
		t.Error("the data differs from PyTorch's")
	}
}

func TestWritesInAnyOrder(t *testing.T) {
	values := make([]float32, 3*chunkLength+5)
	for i := range values {
		values[i] = float32(i)
	}
	file, err := os.Create(filepath.Join(t.TempDir(), ModelName))
	check(t, err)
	w, err := NewWriterAt(file, []Info{{"x", F32, []int{len(values)}}}, nil)
	check(t, err)
	cuts := []int{0, 1, 9, 100, 2*chunkLength + 500, len(values)}
	var group sync.WaitGroup
	for _, i := range rand.New(rand.NewPCG(1, 2)).Perm(len(cuts) - 1) {
		group.Go(func() {
			if err := w.WriteFloat32("x", int64(cuts[i]), values[cuts[i]:cuts[i+1]]); err != nil {
				t.Error(err)
			}
		})
	}
	group.Wait()
	check(t, errors.Join(w.Finish(), file.Close()))
	if !slices.Equal(floats(t, open(t, filepath.Dir(file.Name())), "x", 0, int64(len(values))), values) {
		t.Error("the values changed")
	}
}

func TestWriterRefusesMistakes(t *testing.T) {
	infos := []Info{{"a", U8, []int{4}}, {"b", U8, []int{4}}}
	stream, err := NewWriter(&bytes.Buffer{}, infos, nil)
	check(t, err)
	wantError(t, stream.WriteRaw("b", 0, []byte{1}), "order")
	wantError(t, stream.WriteRaw("c", 0, []byte{1}), "not in the header")
	wantError(t, stream.WriteRaw("a", 0, make([]byte, 5)), "outside")
	_, err = NewWriter(&bytes.Buffer{}, append(infos, infos[0]), nil)
	wantError(t, err, "taken")

	file, err := os.Create(filepath.Join(t.TempDir(), ModelName))
	check(t, err)
	w, err := NewWriterAt(file, infos, nil)
	check(t, err)
	check(t, errors.Join(w.WriteRaw("b", 2, []byte{1, 2}), w.WriteRaw("a", 0, make([]byte, 4)), w.WriteRaw("b", 0, []byte{1})))
	wantError(t, w.WriteRaw("b", 1, []byte{1, 2}), "already written")
	wantError(t, w.Finish(), `element 1 of tensor "b"`)
	check(t, file.Close())
	wantError(t, w.WriteRaw("b", 1, []byte{1}), "closed")
	wantError(t, w.Finish(), "closed")
}

func withHeader(header string, dataSize int) []byte {
	return append(append(binary.LittleEndian.AppendUint64(nil, uint64(len(header))), header...), make([]byte, dataSize)...)
}

func brokenFiles() map[string][]byte {
	const a = `"a":{"dtype":"U8","shape":[4],"data_offsets":[0,4]}`
	return map[string][]byte{
		"too few":           {1, 2},
		"limit":             bytes.Repeat([]byte{0xFF}, 16),
		"git lfs":           []byte("version https://git-lfs.github.com/spec/v1"),
		"torch.save":        []byte("PK\x03\x04\x00\x00\x08\x08"),
		"header alone":      withHeader("{"+a+"}", 0)[:20],
		"not JSON":          withHeader("{"+a, 4),
		"not a JSON object": withHeader("[]", 0),
		"twice":             withHeader("{"+a+","+a+"}", 4),
		`"a" ends at`:       withHeader("{"+a+"}", 3),
		"last 1 bytes":      withHeader("{"+a+"}", 5),
		"overlaps":          withHeader("{"+a+`,"b":{"dtype":"U8","shape":[4],"data_offsets":[3,7]}}`, 7),
		"1 bytes before":    withHeader("{"+a+`,"b":{"dtype":"U8","shape":[4],"data_offsets":[5,9]}}`, 9),
		"takes 16 bytes":    withHeader(`{"a":{"dtype":"F32","shape":[4],"data_offsets":[0,4]}}`, 4),
		"too large":         withHeader(`{"a":{"dtype":"U8","shape":[4294967296,4294967296],"data_offsets":[0,0]}}`, 0),
		"negative":          withHeader(`{"a":{"dtype":"U8","shape":[-2,-2],"data_offsets":[0,4]}}`, 4),
		`"F4"`:              withHeader(`{"a":{"dtype":"F4","shape":[8],"data_offsets":[0,4]}}`, 4),
		"needs a shape":     withHeader(`{"a":null}`, 0),
		metadataKey:         withHeader(`{"__metadata__":{"a":1}}`, 0),
	}
}

func TestRefusesBrokenFiles(t *testing.T) {
	path := filepath.Join(t.TempDir(), ModelName)
	for want, content := range brokenFiles() {
		check(t, os.WriteFile(path, content, 0o666))
		_, err := Open(path)
		wantError(t, err, want)
		wantError(t, err, path)
	}
}

func TestRefusesBrokenIndexes(t *testing.T) {
	dir := t.TempDir()
	check(t, os.WriteFile(filepath.Join(dir, "s"), withHeader(`{"a":{"dtype":"U8","shape":[],"data_offsets":[0,1]}}`, 1), 0o666))
	for weights, want := range map[string]string{
		`{}`:                  "no weight_map",
		`{"a":"../s"}`:        "leaves the folder",
		`{"a":"/s"}`:          "leaves the folder",
		`{"a":"..\\s"}`:       "leaves the folder",
		`{"a":"s","b":"./s"}`: "so does another file",
		`{"a":"gone"}`:        "gone",
	} {
		check(t, os.WriteFile(filepath.Join(dir, IndexName), []byte(`{"weight_map":`+weights+"}"), 0o666))
		_, err := Open(dir)
		wantError(t, err, want)
	}
}

func FuzzReadHeader(f *testing.F) {
	for _, content := range brokenFiles() {
		f.Add(content)
	}
	f.Add(withHeader(`{"a":{"dtype":"F16","shape":[1,2],"data_offsets":[0,4]},"b":{"dtype":"U8","shape":[0],"data_offsets":[4,4]}}`, 4))
	f.Fuzz(func(t *testing.T, content []byte) {
		tensors, _, err := readHeader(bytes.NewReader(content), int64(len(content)))
		if err != nil {
			return
		}
		var data []byte
		for _, tensor := range tensors {
			raw := make([]byte, tensor.Bytes())
			check(t, tensor.ReadRaw(raw, 0))
			data = append(data, raw...)
		}
		if !bytes.Equal(data, content[lengthSize+binary.LittleEndian.Uint64(content):]) {
			t.Error("the tensors do not cover the data exactly")
		}
	})
}

func TestPythonReads(t *testing.T) {
	python := cmp.Or(os.Getenv("SHERD_TEST_PYTHON"), "python3")
	if err := exec.Command(python, "-c", "import safetensors.torch").Run(); err != nil {
		testenv.Missing(t, "needs a Python with safetensors.torch (set SHERD_TEST_PYTHON): %v", err)
	}
	// The first tensor leaves the second unaligned.
	infos := []Info{{"odd", BF16, []int{3}}, {`na"mé`, F32, []int{2, 2}}, {"empty", F32, []int{0}}, {"scalar", F16, nil}}
	file, err := os.Create(filepath.Join(t.TempDir(), ModelName))
	check(t, err)
	w, err := NewWriter(file, infos, map[string]string{"format": "pt"})
	check(t, err)
	for _, info := range infos {
		check(t, w.WriteFloat32(info.Name, 0, []float32{1, 2, 3, 4}[:info.Len()]))
	}
	check(t, errors.Join(w.Finish(), file.Close()))
	if out, err := exec.Command(python, "testdata/make_fixtures.py", file.Name()).CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
}
