package hub

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"strings"

	"github.com/sherd-ml/sherd/internal/format/safetensors"
)

const (
	configName    = "config.json"
	tokenizerName = "tokenizer.json"

	adapterConfigName = "adapter_config.json"

	defaultRevision = "main"
)

// Options adjusts Resolve. Its callbacks run on the caller's goroutine, and may be nil.
type Options struct {
	// Weights asks for the weights too: safetensors, or else those of torch.save.
	Weights bool
	// Also names further files, which a model may lack.
	Also []string
	// Adapter asks for a peft adapter's config and weights in place of a model's.
	Adapter bool
	// Revision is a branch, tag or commit. The default is main.
	Revision string
	// Progress is called when a download starts, several times a second, and with Done equal to Total at its end.
	Progress func(Progress)
	// Warn hears of retries, of waits for other processes, and of falling back on the cache.
	Warn func(message string)
}

// Progress is the state of one file's download, in bytes.
type Progress struct {
	File        string
	Done, Total int64
}

// Resolve returns a local folder for model, which is a folder already or a hub id such as openai-community/gpt2.
// For an id it fetches the config, the tokenizer's files and, if asked, the weights, as the environment directs.
func Resolve(ctx context.Context, model string, opts Options) (string, error) {
	id, err := Locate(model, opts.Warn)
	if err != nil {
		return "", err
	}
	if id == "" {
		if stat, err := os.Stat(model); err == nil && !stat.IsDir() {
			return "", fmt.Errorf("%s is a file, not a model's folder", model)
		}
		return model, nil
	}
	client, err := FromEnv()
	if err != nil {
		return "", err
	}
	return client.Snapshot(ctx, id, opts)
}

// Snapshot is Resolve for a hub id. All files come from one commit. If the hub fails, a cached copy serves.
func (c *Client) Snapshot(ctx context.Context, id string, opts Options) (string, error) {
	if !validID(id) {
		return "", fmt.Errorf("%q is neither a folder nor a hub id such as openai-community/gpt2", id)
	}
	for _, name := range opts.Also {
		if !validFileName(name) {
			return "", fmt.Errorf("%q is not the name of a file within a model", name)
		}
	}
	return fetchRepo(ctx, c, modelRepo, id, opts, (*fetcher).cachedSnapshot, func(f *fetcher) (string, error) { return f.fetchSnapshot(ctx) })
}

// fetchRepo asks the hub, and falls back on the cache.
func fetchRepo[T any](ctx context.Context, c *Client, kind repoKind, id string, opts Options, fromCache, fromHub func(*fetcher) (T, error)) (none T, err error) {
	opts.Revision = cmp.Or(opts.Revision, defaultRevision)
	if !validFileName(opts.Revision) {
		return none, fmt.Errorf("%q is not a branch, tag or commit", opts.Revision)
	}
	f := &fetcher{client: c, opts: opts, kind: kind, id: id, cache: newRepoCache(c.Cache, kind, id)}
	cached, cacheErr := fromCache(f)
	if c.Offline && cacheErr != nil {
		return none, fmt.Errorf("%s: HF_HUB_OFFLINE is set, and %w", id, cacheErr)
	}
	if !c.Offline {
		if f.endpoint, err = c.endpointURL(); err != nil {
			return none, err
		}
		f.http = newHTTPClient(f.endpoint, c.Token)
		defer f.http.CloseIdleConnections()
		f.haveFallback = cacheErr == nil
		fetched, err := fromHub(f)
		if err == nil {
			return fetched, nil
		}
		if cacheErr != nil || ctx.Err() != nil {
			return none, fmt.Errorf("%s: %w", id, err)
		}
		f.warn("%s: %v; using the cached copy", id, err)
	}
	if f.doubt != "" {
		f.warn("%s", f.doubt)
	}
	return cached, nil
}

// A fetcher is one call of Snapshot or DataSet.
type fetcher struct {
	client   *Client
	opts     Options
	kind     repoKind
	id       string
	cache    repoCache
	endpoint *url.URL
	http     *http.Client
	// haveFallback says that the cache could serve, so a hub that is down is not worth waiting for.
	haveFallback bool
	doubt        string // a warning that goes with the cached copy
}

func (f *fetcher) configName() string {
	if f.opts.Adapter {
		return adapterConfigName
	}
	return configName
}

func (f *fetcher) warn(format string, args ...any) {
	if f.opts.Warn != nil {
		f.opts.Warn(fmt.Sprintf(format, args...))
	}
}

func (f *fetcher) cachedSnapshot() (string, error) {
	commit, ok := f.cache.commit(f.opts.Revision)
	if !ok {
		return "", fmt.Errorf("the model is not in the cache at %s", f.client.Cache)
	}
	if err := f.collect(commit, func(name string) (bool, error) { return f.cache.has(commit, name), nil }); err != nil {
		return "", fmt.Errorf("the copy in %s is incomplete: %w", f.client.Cache, err)
	}
	return f.cache.snapshot(commit, ""), nil
}

func (f *fetcher) fetchSnapshot(ctx context.Context) (string, error) {
	file, err := f.describe(ctx, f.opts.Revision, f.configName())
	if isMissing(err) && !f.opts.Weights {
		file, err = f.describe(ctx, f.opts.Revision, tokenizerName)
	}
	if err != nil {
		return "", err
	}
	f.haveFallback = false
	commit := file.commit
	if err := f.collect(commit, func(name string) (bool, error) { return f.fetch(ctx, commit, name) }); err != nil {
		return "", err
	}
	f.moveBranch(commit)
	return f.cache.snapshot(commit, ""), nil
}

// moveBranch comes last, so that an interrupted update leaves the older, whole snapshot in use.
func (f *fetcher) moveBranch(commit string) {
	if err := f.cache.setCommit(f.opts.Revision, commit); err != nil {
		f.warn("%s will not be found offline: %v", f.id, err)
	}
}

// collect calls get for each file that a model may have, and fails if one that it must have is absent.
func (f *fetcher) collect(commit string, get func(name string) (found bool, err error)) error {
	found := map[string]bool{}
	for _, name := range append([]string{
		configName, "generation_config.json", adapterConfigName, "training.json",
		tokenizerName, "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja", "additional_chat_templates/tool_use.jinja",
	}, f.opts.Also...) {
		var err error
		if found[name], err = get(name); err != nil {
			return err
		}
	}
	if !found[tokenizerName] { // an older BERT has these instead
		for _, name := range []string{"vocab.txt", "added_tokens.json"} {
			if _, err := get(name); err != nil {
				return err
			}
		}
	}
	if !found[f.configName()] && (f.opts.Weights || !found[tokenizerName]) {
		return errors.New("it has no " + f.configName())
	}
	if !f.opts.Weights {
		return nil
	}
	names := safetensors.ModelNames
	if f.opts.Adapter {
		names = safetensors.AdapterNames
	}
	for _, name := range names {
		present, err := get(name)
		if present && err == nil && strings.HasSuffix(name, ".json") {
			return f.collectIndexed(commit, name, get)
		} else if present || err != nil {
			return err
		}
	}
	return fmt.Errorf("it has none of %s, and other formats of weights are not read", strings.Join(names, ", "))
}

func (f *fetcher) collectIndexed(commit, indexName string, get func(name string) (found bool, err error)) error {
	index, err := safetensors.ReadIndex(f.cache.snapshot(commit, indexName))
	if err != nil {
		return err
	}
	for _, name := range index.Files() {
		if !validFileName(name) {
			return fmt.Errorf("its index has the unsafe file name %q", name)
		}
		if present, err := get(name); !present || err != nil {
			return cmp.Or(err, fmt.Errorf("it has no %s, which its index lists", name))
		}
	}
	return nil
}

// fetch puts one file of a commit into its snapshot, and reports whether the commit has it.
func (f *fetcher) fetch(ctx context.Context, commit, name string) (bool, error) {
	if f.cache.has(commit, name) {
		return true, nil
	}
	if f.cache.knownMissing(commit, name) {
		return false, nil
	}
	file, err := f.describe(ctx, commit, name)
	if isMissing(err) {
		// A mirror's bare 404 may be passing, so only the hub's own word is kept.
		if status, _ := errors.AsType[*statusError](err); status.code == "EntryNotFound" {
			f.cache.markMissing(commit, name)
		}
		return false, nil
	}
	if err != nil {
		return false, err
	}
	if file.commit != commit {
		return false, fmt.Errorf("%s: the hub answered for commit %s, not %s", name, file.commit, commit)
	}
	if err := f.download(ctx, file); err != nil {
		return false, fmt.Errorf("%s: %w", name, err)
	}
	return true, nil
}

// validID follows the hub's rules. "--" stands for the slash in the cache's folder names.
func validID(id string) bool {
	parts := strings.Split(id, "/")
	for _, part := range parts {
		if !plainName(part) || len(part) > 96 {
			return false
		}
	}
	return len(parts) <= 2 && !strings.Contains(id, "--") && !strings.Contains(id, "..")
}

func plainName(name string) bool {
	const allowed = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-."
	return name != "" && len(name) <= 200 && strings.Trim(name, allowed) == "" && strings.Trim(name, "-.") == name
}

// validFileName accepts a relative path that stays in its folder on every system.
func validFileName(name string) bool {
	for part := range strings.SplitSeq(name, "/") {
		if part == "" || part == "." || part == ".." {
			return false
		}
	}
	return filepath.IsLocal(name) && !strings.ContainsFunc(name, func(r rune) bool { return r < ' ' || r == '\\' || r == ':' })
}

func isHex(s string, length int) bool {
	return len(s) == length && strings.Trim(s, "0123456789abcdef") == ""
}

func isCommit(s string) bool { return isHex(s, 40) }
