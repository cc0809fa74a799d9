package checkpoint

import (
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
)

// Saves into one folder need no lock, which a network file system may refuse, or keep to one host. Each save is a
// generation with files of its own, and begins by making an empty manifest under a name that nobody else has: its claim.
// It commits by renaming that. Whoever wants to remove a generation's files removes its claim first, and then it
// cannot commit.

const (
	partFormat    = "part-%d-%05d.safetensors"
	claimFormat   = "manifest-%d-%s" + partialSuffix
	partialSuffix = ".partial"
)

var errOvertaken = errors.New("another save is writing there; give replicas their group, or let only one of them save")

func partName(generation, rank int) string { return fmt.Sprintf(partFormat, generation, rank) }

func parsePartName(name string) (generation int, ok bool) {
	var rank int
	_, err := fmt.Sscanf(name, "part-%d-%d.safetensors", &generation, &rank)
	return generation, err == nil && generation > 0 && name == partName(generation, rank)
}

// saveFile is a part or a claim.
type saveFile struct {
	name       string
	generation int
	isClaim    bool
}

func parseFileName(name string) (f saveFile, ok bool) {
	f.name = name
	if f.generation, ok = parsePartName(name); ok {
		return f, true
	}
	var rest string
	_, err := fmt.Sscanf(name, "manifest-%d-%s", &f.generation, &rest)
	f.isClaim = err == nil && strings.HasSuffix(rest, partialSuffix) || name == manifestName+partialSuffix
	return f, f.isClaim
}

// folder is the place of one checkpoint. It never touches a file whose name is not of the format.
type folder struct {
	disk
	path string
}

func (f folder) join(name string) string { return filepath.Join(f.path, name) }

// files lists the parts and claims for which a function is true.
func (f folder) files(wanted func(saveFile) bool) (list []saveFile, err error) {
	all, err := os.ReadDir(f.path)
	for _, each := range all {
		if file, ours := parseFileName(each.Name()); ours && wanted(file) {
			list = append(list, file)
		}
	}
	return list, err
}

func anyFile(saveFile) bool { return true }

// begin makes the folder, and claims a generation that no file in it has.
func (f folder) begin() (claim saveFile, err error) {
	defer func() {
		if err != nil {
			_ = f.removeFiles([]saveFile{claim}, true)
			_ = f.removeIfEmpty()
		}
	}()
	if err := makeDir(f.disk, f.path); err != nil {
		return claim, err
	}
	files, err := f.files(anyFile)
	if err != nil {
		return claim, err
	}
	for _, each := range files {
		claim.generation = max(claim.generation, each.generation)
	}
	claim = saveFile{fmt.Sprintf(claimFormat, claim.generation+1, rand.Text()), claim.generation + 1, true}
	if err := writeFile(f.disk, f.join(claim.name), os.O_CREATE|os.O_EXCL, func(io.WriterAt) error { return nil }); err != nil {
		return claim, err
	}
	rivals, err := f.files(func(other saveFile) bool { return other != claim && other.generation >= claim.generation })
	if len(rivals) > 0 {
		return claim, errOvertaken
	}
	return claim, err
}

// commit puts a manifest in place, and returns the files that it outdates. If it fails, the one before stands.
func (f folder) commit(claim saveFile, m *manifest) (earlier []saveFile, err error) {
	for _, part := range m.Files {
		if _, err := os.Stat(f.join(part.Name)); err != nil {
			return nil, fmt.Errorf("all ranks must see the same folder: %w", err)
		}
	}
	text, err := m.encode()
	if err != nil {
		return nil, err
	}
	if _, err := decodeManifest(text); err != nil { // what would not load must not replace what does
		return nil, fmt.Errorf("its manifest would not be valid: %w", err)
	}
	err = writeFile(f.disk, f.join(claim.name), 0, func(out io.WriterAt) error {
		_, err := out.WriteAt(text, 0)
		return err
	})
	if err == nil {
		earlier, err = f.files(func(other saveFile) bool { return other.generation < claim.generation })
	}
	if err == nil {
		err = f.removeFiles(earlier, true)
	}
	if err != nil {
		return nil, err
	}
	return earlier, publish(f.disk, f.join(claim.name), f.join(manifestName))
}

// abandon removes what a failed save has written, and returns its error. One that has lost its claim may have lost its
// generation to another save too, so it leaves the files for the next.
func (f folder) abandon(claim saveFile, cause error) error {
	if _, err := os.Stat(f.join(claim.name)); errors.Is(err, fs.ErrNotExist) {
		return errOvertaken
	}
	own, _ := f.files(func(other saveFile) bool { return other.generation == claim.generation })
	if f.removeFiles(own, false) == nil && f.removeFiles([]saveFile{claim}, true) == nil {
		_ = f.removeIfEmpty()
	}
	return cause
}

// removeFiles removes either the claims or the parts of a list.
func (f folder) removeFiles(files []saveFile, claims bool) (err error) {
	for _, each := range files {
		if each.isClaim == claims {
			err = errors.Join(err, removeIfThere(f.disk, f.join(each.name)))
		}
	}
	return err
}

func removeIfThere(d disk, path string) error {
	if err := d.Remove(path); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

func (f folder) removeIfEmpty() error {
	if left, err := os.ReadDir(f.path); err != nil || len(left) > 0 {
		return nil
	}
	return removeIfThere(f.disk, f.path)
}

// remove deletes the checkpoint, the manifest before the parts, so that what a kill leaves counts as unfinished. With
// unlessFinished it spares one whose save has committed meanwhile. Of a link, which may lead to another run's
// checkpoint, it deletes only the link.
func (f folder) remove(unlessFinished bool) error {
	if stat, err := os.Lstat(f.path); err == nil && !stat.IsDir() {
		return f.Remove(f.path)
	}
	files, err := f.files(anyFile)
	if err == nil {
		err = f.removeFiles(files, true)
	}
	if err != nil || unlessFinished && !f.isUnfinished() {
		return err
	}
	if !unlessFinished {
		if err := removeIfThere(f.disk, f.join(manifestName)); err != nil {
			return err
		}
	}
	if err := f.removeFiles(files, false); err != nil {
		return err
	}
	return f.removeIfEmpty()
}

func (f folder) isUnfinished() bool {
	_, err := os.Lstat(f.join(manifestName))
	return errors.Is(err, fs.ErrNotExist)
}
