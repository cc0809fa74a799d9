package hub

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/sherd-ml/sherd/internal/format/safetensors"
	"github.com/sherd-ml/sherd/internal/testing/testenv"
)

func TestFillsTheStandardCache(t *testing.T) {
	h := newMockHub(t)
	if _, err := h.Snapshot(t.Context(), testID, Options{}); err != nil || h.count("GET "+weightsName) != 0 {
		t.Fatalf("without weights: %v, %v", err, h.tries)
	}
	var last Progress
	dir := h.wantAll(Options{Progress: func(p Progress) { last = p }})
	repo := filepath.Join(h.Cache, "models--owner--model")
	if ref, _ := os.ReadFile(filepath.Join(repo, "refs", "main")); string(ref) != h.commit || dir != filepath.Join(repo, "snapshots", h.commit) {
		t.Errorf("main is %q, and the folder is %s", ref, dir)
	}
	if !isFile(filepath.Join(repo, "blobs", fmt.Sprintf("%x", sha256.Sum256([]byte(h.files[weightsName]))))) {
		t.Error("the blob is not named by its hash")
	}
	if last != (Progress{weightsName, 10000, 10000}) || h.count("GET "+configName) != 1 || h.count("HEAD chat_template.jinja") != 1 {
		t.Errorf("progress %v, requests %v", last, h.tries)
	}
}

func TestANewCommitFetchesOnlyWhatChanged(t *testing.T) {
	h := newMockHub(t)
	first := h.wantAll(Options{})
	h.commit, h.files[configName] = strings.Repeat("b", 40), `{"a": 2}`
	if h.wantAll(Options{}) == first || h.count("GET "+weightsName) != 1 {
		t.Errorf("requests %v", h.tries)
	}
}

func TestIndexedWeights(t *testing.T) {
	h := newMockHub(t)
	delete(h.files, weightsName)
	h.wantError(testID, "other formats")
	h = newMockHub(t)
	delete(h.files, weightsName)
	h.files[safetensors.IndexName] = `{"weight_map": {"a": "one.safetensors", "b": "sub/two #2.safetensors"}}`
	h.files["one.safetensors"], h.files["sub/two #2.safetensors"] = "1", "22"
	h.wantAll(Options{})
}

func TestWeightsFromTorchSaveComeSecond(t *testing.T) {
	h := newMockHub(t)
	h.files["pytorch_model.bin"] = "pickled"
	if _, err := h.Snapshot(t.Context(), testID, Options{Weights: true}); err != nil || h.count("GET pytorch_model.bin") != 0 {
		t.Errorf("requests %v, with %v", h.tries, err)
	}
	for _, files := range []map[string]string{
		{"pytorch_model.bin": "pickled"}, {"pytorch_model.bin.index.json": `{"weight_map": {"a": "one.bin"}}`, "one.bin": "1"},
	} {
		h = newMockHub(t)
		delete(h.files, weightsName)
		maps.Copy(h.files, files)
		h.wantAll(Options{})
		h.Offline = true
		h.wantAll(Options{})
	}
}

func TestRenamedAndTokenizerOnlyModels(t *testing.T) {
	h := newMockHub(t)
	delete(h.files, configName)
	if dir, err := h.Snapshot(t.Context(), "old-name", Options{}); err != nil || !isFile(filepath.Join(dir, tokenizerName)) {
		t.Errorf("got %s, %v", dir, err)
	}
}

func TestOffline(t *testing.T) {
	h := newMockHub(t)
	h.Offline = true
	h.wantError(testID, "not in the cache")
	h.Offline = false
	if _, err := h.Snapshot(t.Context(), testID, Options{}); err != nil {
		t.Fatal(err)
	}
	h.Offline = true
	h.wantError(testID, "incomplete")
	h.Offline = false
	h.wantAll(Options{})
	h.Offline, h.tries = true, map[string]int{}
	h.wantAll(Options{})
	if len(h.tries) > 0 {
		t.Errorf("requests while offline: %v", h.tries)
	}
}

func TestHubDown(t *testing.T) {
	h := newMockHub(t)
	down := func(w http.ResponseWriter, _ *http.Request, _ string, _ int) bool {
		w.WriteHeader(http.StatusServiceUnavailable)
		return true
	}
	h.intercept = down
	h.wantError(testID, "503")
	if h.count("HEAD "+configName) != maxAttempts {
		t.Errorf("requests %v", h.tries)
	}
	h.intercept = nil
	h.wantAll(Options{})
	h.intercept = down
	var warnings []string
	h.wantAll(Options{Warn: func(s string) { warnings = append(warnings, s) }})
	if len(warnings) != 1 || !strings.Contains(warnings[0], "cached copy") {
		t.Errorf("warnings %q", warnings)
	}
}

func TestRecoversFromBadDownloads(t *testing.T) {
	for _, fault := range []string{"broken", "stalled", "range ignored", "damaged"} {
		t.Run(fault, func(t *testing.T) {
			h := newMockHub(t)
			h.StallTimeout = 500 * time.Millisecond
			h.onDownload(weightsName, func(w http.ResponseWriter, r *http.Request, try int) bool {
				switch {
				case try == 1 && fault == "damaged":
					fmt.Fprint(w, strings.Repeat("x", 10000))
				case try == 1:
					h.sendStart(w, 1234)
					if fault == "stalled" {
						<-r.Context().Done()
					}
				case try == 2 && fault != "damaged" && r.Header.Get("Range") != "bytes=1234-":
					t.Errorf("resumed with the range %q", r.Header.Get("Range"))
				case fault == "range ignored":
					h.sendStart(w, 10000)
				default:
					return false
				}
				return true
			})
			h.wantAll(Options{})
		})
	}
}

func TestALaterCallResumes(t *testing.T) {
	h := newMockHub(t)
	h.onDownload(weightsName, func(w http.ResponseWriter, r *http.Request, try int) bool {
		if try == 1 {
			h.sendStart(w, 500)
		} else if r.Header.Get("Range") != "bytes=500-" {
			t.Errorf("resumed with the range %q", r.Header.Get("Range"))
		}
		return try == 1
	})
	h.RetryDelay = time.Hour
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	if _, err := h.Snapshot(ctx, testID, Options{Weights: true, Warn: func(string) { cancel() }}); !errors.Is(err, context.Canceled) {
		t.Fatal(err)
	}
	h.wantAll(Options{})
}

func TestDamageNeverEntersTheCache(t *testing.T) {
	for _, name := range []string{configName, weightsName} {
		h := newMockHub(t)
		h.onDownload(name, func(w http.ResponseWriter, _ *http.Request, _ int) bool {
			fmt.Fprint(w, strings.Repeat("x", len(h.files[name])))
			return true
		})
		h.wantError(testID, "checksum")
		h.intercept = nil
		h.wantAll(Options{})
	}
}

// The mirror gives every file one ETag, which is no checksum and no safe name, and answers a first download with a page.
func TestAMirrorWithoutChecksums(t *testing.T) {
	for _, page := range []string{"<html>busy</html>", strings.Repeat("x", 20000)} {
		for _, announced := range []bool{true, false} {
			h := newMockHub(t)
			h.files[tokenizerName] = `{"b": 2}` // as long as the config
			h.intercept = func(w http.ResponseWriter, r *http.Request, name string, try int) bool {
				content, exists := h.files[name]
				w.Header().Set("Etag", `"../../same"`)
				switch {
				case !exists:
					return false
				case r.Method == http.MethodGet && try == 1:
					if announced {
						w.Header().Set("Content-Length", strconv.Itoa(len(page)))
					}
					w.(http.Flusher).Flush()
					fmt.Fprint(w, page)
				default:
					http.ServeContent(w, r, "", time.Time{}, strings.NewReader(content))
				}
				return true
			}
			h.direct = true
			h.wantAll(Options{})
		}
	}
}

func TestWithoutLocksCallersStillGetWholeFiles(t *testing.T) {
	h := newMockHub(t)
	if err := os.WriteFile(filepath.Join(h.Cache, ".locks"), nil, 0o666); err != nil { // so that no lock can be made
		t.Fatal(err)
	}
	var arrived, callers sync.WaitGroup
	arrived.Add(3)
	h.onDownload(weightsName, func(w http.ResponseWriter, r *http.Request, try int) bool {
		if try <= 3 {
			arrived.Done()
			arrived.Wait()
		}
		return false
	})
	for range 3 {
		callers.Go(func() { h.wantAll(Options{}) })
	}
	callers.Wait()
	if blobs, _ := os.ReadDir(filepath.Join(h.Cache, "models--owner--model", "blobs")); len(blobs) != len(h.files) {
		t.Errorf("the cache holds %v", blobs)
	}
}

func TestWaitsAsTheHubAsks(t *testing.T) {
	for _, c := range [][3]string{
		{"RateLimit", `"resolvers";r=0;t=200`, "again in 3m21s"}, {"Retry-After", "90", "again in 1m30s"},
		{"RateLimit", `"api";r=7;t=200, "resolvers";r=0;t=4`, "again in 5s"}, {"Retry-After", "7200", "a wait of 2h"},
	} {
		h := newMockHub(t)
		h.intercept = func(w http.ResponseWriter, _ *http.Request, _ string, _ int) bool {
			w.Header().Set(c[0], c[1])
			w.WriteHeader(http.StatusTooManyRequests)
			return true
		}
		ctx, cancel := context.WithCancelCause(t.Context())
		_, err := h.Snapshot(ctx, testID, Options{Warn: func(text string) { cancel(errors.New(text)) }})
		cancel(nil)
		if err == nil || !strings.Contains(err.Error(), c[2]) {
			t.Errorf("%s: %s gave %v", c[0], c[1], err)
		}
	}
}

func TestAPathThatHasGoneIsNoHubID(t *testing.T) {
	t.Chdir(t.TempDir())
	if err := errors.Join(os.Mkdir("tuned", 0o777), os.Symlink("gone", "link"), os.WriteFile("file", nil, 0o666)); err != nil {
		t.Fatal(err)
	}
	for name, want := range map[string]string{
		"tuned": "", "tuned/model": "error", "link": "error", "link/x": "error", "./a": "error", "a/b/": "error",
		"hf://tuned/model": "tuned/model", "file/x": "file/x", "a/b": "a/b", "a/model": "a/model, warned",
	} {
		warned := ""
		got, err := Locate(name, func(string) { warned = ", warned" })
		if err != nil {
			got = "error"
		}
		if got+warned != want {
			t.Errorf("%s: got %q (%v), want %q", name, got+warned, err, want)
		}
	}
}

func TestManyCallersDownloadOnce(t *testing.T) {
	h := newMockHub(t)
	var group sync.WaitGroup
	for range 4 {
		group.Go(func() { h.wantAll(Options{}) })
	}
	group.Wait()
	if h.count("GET "+weightsName) != 1 {
		t.Errorf("requests %v", h.tries)
	}
}

func TestNoNameLeavesTheCache(t *testing.T) {
	h := newMockHub(t)
	for _, id := range []string{"", "../x", "a/b/c", "/a", `a\b`, "a/..", "a--b", "a/b?c"} {
		h.wantError(id, "neither a folder nor a hub id")
	}
	if _, err := h.Snapshot(t.Context(), testID, Options{Revision: "../x"}); err == nil || len(h.tries) > 0 {
		t.Errorf("a bad revision gave %v, and requests %v", err, h.tries)
	}
	h.intercept = func(w http.ResponseWriter, _ *http.Request, _ string, _ int) bool {
		w.Header().Set("X-Repo-Commit", "../../x")
		return false
	}
	h.wantError(testID, "commit")
	h.intercept = nil
	delete(h.files, weightsName)
	h.files[safetensors.IndexName] = `{"weight_map": {"a": "../../../x.safetensors"}}`
	h.wantError(testID, "leaves the folder")
}

func TestRefusalsAreExplained(t *testing.T) {
	h := newMockHub(t)
	h.wantError("owner/other", "HF_TOKEN")
	h.intercept = func(w http.ResponseWriter, _ *http.Request, _ string, _ int) bool {
		refuse(w, http.StatusForbidden, "GatedRepo")
		return true
	}
	h.wantError(testID, "gated")
	if h.count("HEAD "+configName) != 1 {
		t.Errorf("requests %v", h.tries)
	}
}

func TestEnvironment(t *testing.T) {
	for _, variable := range os.Environ() {
		if name, _, _ := strings.Cut(variable, "="); strings.HasPrefix(name, "HF_") || strings.HasPrefix(name, "HUGGING") || name == "TRANSFORMERS_OFFLINE" {
			t.Setenv(name, "")
		}
	}
	h, home := newMockHub(t), t.TempDir()
	t.Setenv("HF_HOME", home)
	t.Setenv("HF_ENDPOINT", h.Endpoint+"/")
	if err := os.WriteFile(filepath.Join(home, "token"), []byte("secret\n"), 0o600); err != nil {
		t.Fatal(err)
	}
	for model, want := range map[string]string{home: home, testID: filepath.Join(home, "hub", "models--owner--model", "snapshots", h.commit)} {
		if dir, err := Resolve(t.Context(), model, Options{}); dir != want {
			t.Errorf("%s resolves to %s, %v", model, dir, err)
		}
	}
	t.Setenv("HF_TOKEN", "other")
	t.Setenv("SHERD_TEST_PLACE", "else")
	t.Setenv("HF_HUB_CACHE", "${SHERD_TEST_PLACE}where/$SHERD_TEST_PLACE/$SHERD_TEST_UNSET")
	t.Setenv("HF_HUB_OFFLINE", "yes")
	if c, err := FromEnv(); err != nil || c.Token != "other" || c.Cache != "elsewhere/else/$SHERD_TEST_UNSET" || !c.Offline {
		t.Errorf("got %+v, %v", c, err)
	}
}

func TestRealHub(t *testing.T) {
	c, err := FromEnv()
	if err != nil {
		t.Fatal(err)
	}
	c.Cache, c.Token, c.RetryDelay = t.TempDir(), "", time.Millisecond
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	dir, err := c.Snapshot(ctx, "distilbert/distilgpt2", Options{})
	if _, unreachable := errors.AsType[passingError](err); c.Offline || unreachable || ctx.Err() != nil {
		testenv.Missing(t, "needs the hub: %v", err)
	}
	if err != nil {
		t.Fatal(err)
	}
	if config, _ := os.ReadFile(filepath.Join(dir, configName)); !strings.Contains(string(config), `"gpt2"`) || !isFile(filepath.Join(dir, tokenizerName)) {
		t.Errorf("%s lacks a file; its config is %s", dir, config)
	}
}
