package sherd_test

import (
	"go/build"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

// layers lists the packages from the bottom up. A package may import from its own line and those above it here.
// A subpackage belongs with its parent.
var layers = [][]string{
	{"internal/cachedir", "internal/goroutine", "internal/mmap", "internal/testenv", "internal/ir"},
	{"internal/hub", "internal/records", "internal/safetensors", "internal/tensorboard", "internal/nvlib", "internal/loop"},
	{"internal/plan"},
	{"internal/device", "internal/ref"},
	{"internal/comm", "internal/launch", "internal/devicetest"},
	{"internal/cpu", "internal/cuda"},
	{"internal/passes"},
	{"internal/engine", "internal/report"},
	{"."},
	{"nn", "optim", "dist"},
	{"models", "checkpoint", "data", "tokenizer", "internal/testkit", "internal/optest", "internal/fuzz"},
	{"train"},
	{"cmd", "examples", "bench"},
}

func layerOf(pkg string) int {
	return slices.IndexFunc(layers, func(line []string) bool {
		return slices.ContainsFunc(line, func(each string) bool { return pkg == each || strings.HasPrefix(pkg, each+"/") })
	})
}

func TestImportsPointDown(t *testing.T) {
	if _, err := os.Stat("go.mod"); err != nil {
		t.Skip("the test binary runs away from the source")
	}
	const module = "github.com/sherd-ml/sherd"
	err := filepath.WalkDir(".", func(dir string, entry fs.DirEntry, err error) error {
		if err != nil || !entry.IsDir() {
			return err
		}
		if name := entry.Name(); dir != "." && (name == "testdata" || name[0] == '.' || name[0] == '_') {
			return filepath.SkipDir
		}
		pkg, _ := build.ImportDir(dir, 0) // a folder with no Go files imports nothing
		from := filepath.ToSlash(dir)
		if len(pkg.GoFiles) > 0 && layerOf(from) < 0 {
			t.Errorf("%s is in no layer", from)
		}
		for _, path := range pkg.Imports {
			rest, ours := strings.CutPrefix(path, module)
			to := filepath.ToSlash(filepath.Clean("." + rest))
			if ours && (layerOf(to) > layerOf(from) || strings.HasPrefix(from, "examples") && strings.HasPrefix(to, "internal")) {
				t.Errorf("%s must not import %s", from, to)
			}
		}
		return nil
	})
	if err != nil {
		t.Fatal(err)
	}
}
