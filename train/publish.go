package train

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/sherd-ml/sherd/internal/host/atomicfile"
)

const stageName = "stage"

// writtenSums has a checksum of each file that the run last published, by folder and name. It tells the run's own files,
// which it may replace, from those that somebody has edited or put there.
type writtenSums map[string]map[string]string

// readWritten takes a file that is missing or damaged for an empty one, after which nothing is replaced.
func (f *runFolder) readWritten() writtenSums {
	var sums writtenSums
	if content, err := os.ReadFile(f.path(writtenFile)); err != nil || json.Unmarshal(content, &sums) != nil || sums == nil {
		return writtenSums{}
	}
	return sums
}

func (f *runFolder) writeWritten(sums writtenSums) error {
	content, err := json.Marshal(sums)
	if err != nil {
		return err
	}
	return atomicfile.WriteFile(f.path(writtenFile), content, 0o666)
}

// sumFile returns nothing if there is no such file.
func sumFile(path string) (string, error) {
	switch info, err := os.Stat(path); {
	case errors.Is(err, fs.ErrNotExist):
		return "", nil
	case err != nil:
		return "", err
	case !info.Mode().IsRegular():
		return "no file", nil
	}
	file, err := os.Open(path)
	if err != nil {
		return "", err
	}
	defer file.Close()
	sum := crc32.New(crc32.MakeTable(crc32.Castagnoli))
	size, err := io.CopyBuffer(sum, struct{ io.Reader }{file}, make([]byte, 1<<20))
	return fmt.Sprintf("%d-%08x", size, sum.Sum32()), err
}

// stage is a private folder in which files are written before they are published.
type stage struct {
	folder *runFolder
	name   string // of the folder that they are for, within the run's
	record string // under which their sums are kept
	dir    string
}

// stage makes one within the folder that it is for, if that exists, since it may be a link to another disk.
func (f *runFolder) stage(name string) (*stage, error) {
	if err := f.checkOwner(); err != nil {
		return nil, err
	}
	beside := f.path(stageName)
	if exists(f.path(name)) {
		beside = f.path(name, stageName)
	}
	private := atomicfile.TempName(beside)
	s := &stage{folder: f, name: name, record: name, dir: filepath.Join(private, "files")}
	if err := os.Mkdir(private, 0o700); err != nil {
		return nil, err
	}
	return s, os.Mkdir(s.dir, 0o777)
}

func (s *stage) discard() {
	if s.folder != nil {
		_ = os.RemoveAll(filepath.Dir(s.dir)) // or the next run does
	}
}

// publish moves the files into place. A new folder appears whole. In one that exists, only the run's own files are
// replaced, and they keep their modes: an edit stays if the run has nothing new for that file, and is set aside otherwise.
func (s *stage) publish(monitor Monitor) error {
	fresh, err := s.sums()
	if err = cmp.Or(err, s.folder.checkOwner()); err != nil {
		return err
	}
	written := s.folder.readWritten()
	if exists(s.folder.path(s.name)) {
		err = s.merge(written[s.record], fresh, monitor)
	} else {
		err = os.Rename(s.dir, s.folder.path(s.name))
	}
	if err != nil {
		return err
	}
	written[s.record] = fresh
	_ = s.folder.writeWritten(written) // without it, the next export only sets aside more than it must
	return nil
}

// publishFile writes one file at the top of the run's folder.
func (f *runFolder) publishFile(name string, content []byte, monitor Monitor) error {
	s, err := f.stage(".")
	if err != nil {
		return err
	}
	defer s.discard()
	if name != curveFile { // which has always had the folder's own record
		s.record = name
	}
	if err := os.WriteFile(filepath.Join(s.dir, name), content, 0o666); err != nil {
		return err
	}
	return s.publish(monitor)
}

func (s *stage) sums() (map[string]string, error) {
	var names []string
	err := fs.WalkDir(os.DirFS(s.dir), ".", func(name string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() {
			names = append(names, name)
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	found := make([]string, len(names))
	err = inParallel(len(names), func(i int) (err error) {
		found[i], err = sumFile(filepath.Join(s.dir, names[i]))
		return err
	})
	sums := map[string]string{}
	for i, name := range names {
		sums[name] = found[i]
	}
	return sums, err
}

// merge compares three sums of each file: as the run last wrote it, as it is, and as the run would write it now.
func (s *stage) merge(last, fresh map[string]string, monitor Monitor) (err error) {
	names := slices.Compact(slices.Sorted(slices.Values(slices.AppendSeq(slices.Collect(maps.Keys(last)), maps.Keys(fresh)))))
	found := map[string]string{}
	for _, name := range names {
		if found[name], err = sumFile(s.folder.path(s.name, name)); err != nil {
			return err
		}
		// With no record, equal weights show that the folder is this very export.
		if last == nil && strings.HasSuffix(name, ".safetensors") && found[name] == fresh[name] {
			last = fresh
		}
	}
	for _, name := range names {
		path, edited := s.folder.path(s.name, name), found[name] != "" && found[name] != last[name]
		switch {
		case found[name] == fresh[name]:
		case edited && s.name != "." && (name == cardFile || name == curveFile): // a card is the user's to write
			monitor.notef("%s is not the run's own, and stays as it is", path)
			delete(fresh, name)
		case edited && (fresh[name] == last[name] || fresh[name] == ""):
			monitor.notef("%s differs from what the run would write, and stays as it is", path)
		case fresh[name] == "":
			err = os.Remove(path)
		default:
			err = replaceFile(filepath.Join(s.dir, name), path, edited, monitor)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func replaceFile(from, to string, edited bool, monitor Monitor) error {
	if old, err := os.Stat(to); err == nil && old.Mode().IsRegular() {
		atomicfile.Inherit(from, old)
	}
	if edited {
		if err := setAside(to, "may hold changes that are not the run's", monitor); err != nil {
			return err
		}
	}
	if err := os.MkdirAll(filepath.Dir(to), 0o777); err != nil {
		return err
	}
	return os.Rename(from, to)
}

// setAside gives a file or a folder a name that is free.
func setAside(path, why string, monitor Monitor) error {
	kept := path + keptSuffix
	for n := 2; exists(kept); n++ {
		kept = fmt.Sprint(path, keptSuffix, n)
	}
	monitor.warnf("%s %s, so it is kept as %s", path, why, filepath.Base(kept))
	return os.Rename(path, kept)
}
