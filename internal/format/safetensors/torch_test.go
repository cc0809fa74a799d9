package safetensors

import (
	"archive/zip"
	"bytes"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/sherd-ml/sherd/internal/testing/testenv"
)

func raw(t *testing.T, of *Tensor, first int64) []byte {
	data := make([]byte, (of.Len()-first)*of.DType.Size())
	check(t, of.ReadRaw(data, first))
	return data
}

func TestReadsWhatTorchSaveWrote(t *testing.T) {
	wanted := open(t, "testdata/torch/want.safetensors").Tensors()
	for _, name := range []string{"archive", "stream", "protocol5"} {
		r := open(t, "testdata/torch/"+name+".pth")
		if len(r.Tensors()) != len(wanted) {
			t.Errorf("%s has %d tensors, want %d", name, len(r.Tensors()), len(wanted))
		}
		for _, want := range wanted {
			got, ok := r.Tensor(want.Name)
			if !ok || got.DType != want.DType || !slices.Equal(got.Shape, want.Shape) {
				t.Fatalf("%s has %v for %v", name, got, want.Info)
			}
			for first := range want.Len() + 1 {
				if !bytes.Equal(raw(t, got, first), raw(t, want, first)) {
					t.Errorf("in %s, %s differs from element %d on", name, want.Name, first)
				}
			}
		}
	}
	if codes := open(t, "testdata/torch/fp8.pth").Tensors()[0]; codes.DType != F8E4M3 || string(raw(t, codes, 0)) != "\x38\xc0" {
		t.Errorf("FP8 is %v", codes.Info)
	}
	_, err := Open("testdata/torch/sparse.pth")
	wantError(t, err, `"graph": it is made by "torch._utils._rebuild_sparse_tensor"`)
}

func TestAFolderMayHaveFilesFromTorchSave(t *testing.T) {
	content, err := os.ReadFile("testdata/torch/fp8.pth")
	check(t, err)
	for name, openFolder := range map[string]func(string) (*Reader, error){"pytorch_model.bin": Open, "adapter_model.bin": OpenAdapter, "one.bin": Open} {
		dir := t.TempDir()
		check(t, os.WriteFile(filepath.Join(dir, name), content, 0o666))
		if name == "one.bin" {
			_, err := Open(dir)
			wantError(t, err, `but has ["one.bin"]`)
			check(t, os.WriteFile(filepath.Join(dir, "pytorch_model.bin.index.json"), []byte(`{"weight_map": {"codes": "one.bin"}}`), 0o666))
		}
		r, err := openFolder(dir)
		check(t, err)
		if _, ok := r.Tensor("codes"); !ok {
			t.Errorf("%s was not read", name)
		}
		check(t, r.Close())
	}
}

// archiveOf has a storage of two floats, and one more entry.
func archiveOf(t *testing.T, name, content string, method uint16) []byte {
	var file bytes.Buffer
	w := zip.NewWriter(&file)
	for name, content := range map[string]string{"data/0": "12345678", name: content} {
		entry, err := w.CreateHeader(&zip.FileHeader{Name: "m/" + name, Method: method})
		check(t, err)
		_, err = entry.Write([]byte(content))
		check(t, err)
	}
	check(t, w.Close())
	return file.Bytes()
}

func vector(offset, size, stride string) string {
	return "ctorch._utils\n_rebuild_tensor_v2\n((Nctorch\nFloatStorage\nU\x010tQ" + offset + size + "\x85" + stride + "\x85tR"
}

// An optimizer's state then had addresses as its keys.
func TestReadsPicklesOfPython2(t *testing.T) {
	two := vector("K\x00", "K\x02", "K\x01")
	file := archiveOf(t, "data.pkl", "}(I140245623451232\n"+two+"L-4294967296L\n"+two+"U\x04args(c__main__\nOptions\no}bu.", zip.Store)
	got, _, err := readAny(bytes.NewReader(file), int64(len(file)))
	check(t, err)
	if len(got) != 2 || got[0].Name != "140245623451232" || got[1].Name != "-4294967296" {
		t.Errorf("the tensors are %v", got)
	}
}

func TestRefusesBrokenPickles(t *testing.T) {
	pickle := func(program string) []byte { return archiveOf(t, "data.pkl", program, zip.Store) }
	two := vector("K\x00", "K\x02", "K\x01")
	cases := map[string][]byte{
		"past the end":    pickle(vector("K\x01", "K\x02", "K\x01") + "."),
		"description is":  pickle(vector("K\x00", "K\x02", "J\xff\xff\xff\xff") + "."),
		"256 times":       pickle(vector("K\x00", "J\xff\xff\xff\x7f", "K\x00") + "."),
		"is missing":      pickle(strings.Replace(two, "\x010", "\x011", 1) + "."),
		"two tensors":     pickle("}(K\x01" + two + "U\x011" + two + "u."),
		"than 1024 bytes": pickle("}X\x00\x08\x00\x00" + strings.Repeat("a", 2048) + two + "s."),
		"cut short":       pickle("\x8d\xff\xff\xff\xff\xff\xff\xff\x7f."),
		"100 deep":        pickle("]q\x00h\x00a."),
		"damaged before":  pickle("Na."),
		"0xff":            pickle("\xff"),
		"no tensor":       pickle("cbuiltins\nprint\nU\x02hi\x85R."),
		"TorchScript":     archiveOf(t, "constants.pkl", "", zip.Store),
		"unzip it":        archiveOf(t, "config.json", "", zip.Store),
		"compressed":      archiveOf(t, "data.pkl", two+".", zip.Deflate),
	}
	if testenv.Effort(false, true) {
		cases["too often"] = pickle("]" + strings.Repeat("q\x00h\x00\x86", 60) + ".")
		cases["instructions"] = pickle(strings.Repeat("N0", 1<<22))
	}
	for want, file := range cases {
		_, _, err := readAny(bytes.NewReader(file), int64(len(file)))
		wantError(t, err, want)
	}
}

func TestDamagedTorchFilesNeverPanic(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for _, name := range []string{"archive", "stream"} {
		whole, err := os.ReadFile("testdata/torch/" + name + ".pth")
		check(t, err)
		for range testenv.Effort(100, 3000) {
			file := slices.Clone(whole)
			file[random.IntN(len(file))] = byte(random.Uint32())
			tensors, _, _ := readAny(bytes.NewReader(file), int64(len(file)))
			for _, each := range tensors {
				raw(t, each, max(each.Len()-99, 0))
			}
			cut := random.IntN(len(whole))
			if _, _, err := readAny(bytes.NewReader(whole[:cut]), int64(cut)); err == nil {
				t.Errorf("%s was read from its first %d bytes", name, cut)
			}
		}
	}
}
