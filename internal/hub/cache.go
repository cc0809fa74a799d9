package hub

import (
	"crypto/rand"
	"errors"
	"io"
	"os"
	"path/filepath"
	"strings"
)

// A repoCache is one model's part of the cache:
//
//	models--OWNER--NAME/blobs/ETAG               the contents of a file
//	models--OWNER--NAME/snapshots/COMMIT/FILE    a link to a blob
//	models--OWNER--NAME/refs/BRANCH              a commit
//	models--OWNER--NAME/.no_exist/COMMIT/FILE    says that the commit lacks the file
//	.locks/models--OWNER--NAME/ETAG.lock         held while a blob is written
//
// Callers check every name before it comes here.
type repoCache struct{ dir, locks string }

func newRepoCache(root, id string) repoCache {
	name := "models--" + strings.ReplaceAll(id, "/", "--")
	return repoCache{filepath.Join(root, name), filepath.Join(root, ".locks", name)}
}

func (c repoCache) blob(etag string) string { return filepath.Join(c.dir, "blobs", etag) }

func (c repoCache) snapshot(commit, name string) string {
	return filepath.Join(c.dir, "snapshots", commit, name)
}

func (c repoCache) has(commit, name string) bool { return isFile(c.snapshot(commit, name)) }

func (c repoCache) knownMissing(commit, name string) bool {
	return isFile(filepath.Join(c.dir, ".no_exist", commit, name))
}

// markMissing only saves a request next time, so it may fail, as in a read-only cache.
func (c repoCache) markMissing(commit, name string) {
	_ = replace(filepath.Join(c.dir, ".no_exist", commit, name), func(path string) error { return os.WriteFile(path, nil, 0o666) })
}

func (c repoCache) commit(revision string) (string, bool) {
	if isCommit(revision) {
		return revision, true
	}
	content, err := os.ReadFile(filepath.Join(c.dir, "refs", revision))
	commit := strings.TrimSpace(string(content))
	return commit, err == nil && isCommit(commit)
}

func (c repoCache) setCommit(revision, commit string) error {
	if known, _ := c.commit(revision); known == commit {
		return nil
	}
	return replace(filepath.Join(c.dir, "refs", revision), func(path string) error { return os.WriteFile(path, []byte(commit), 0o666) })
}

// link makes a blob appear in a snapshot. Without symbolic links, as often on Windows, it uses a hard link or a copy.
func (c repoCache) link(file remoteFile) error {
	blob, pointer := c.blob(file.etag), c.snapshot(file.commit, file.name)
	relative, err := filepath.Rel(filepath.Dir(pointer), blob)
	if err != nil {
		return err
	}
	return replace(pointer, func(path string) error {
		if os.Symlink(relative, path) == nil || os.Link(blob, path) == nil {
			return nil
		}
		return copyFile(blob, path)
	})
}

// replace has create make a file beside path and renames it, so that other processes see all of it or nothing.
func replace(path string, create func(path string) error) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o777); err != nil {
		return err
	}
	temporary := path + "." + rand.Text() + ".tmp"
	defer os.Remove(temporary)
	if err := create(temporary); err != nil {
		return err
	}
	return os.Rename(temporary, path)
}

func copyFile(from, to string) error {
	source, err := os.Open(from)
	if err != nil {
		return err
	}
	defer source.Close()
	target, err := os.Create(to)
	if err != nil {
		return err
	}
	_, err = io.Copy(target, source)
	return errors.Join(err, target.Close())
}

func isFile(path string) bool {
	stat, err := os.Stat(path)
	return err == nil && stat.Mode().IsRegular()
}
