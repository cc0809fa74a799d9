package hub

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"path/filepath"
	"strconv"
	"strings"
	"time"
)

const (
	maxAttempts   = 5
	maxRedirects  = 10
	maxRetryDelay = time.Minute
)

func sameOrigin(a, b *url.URL) bool { return a.Scheme == b.Scheme && strings.EqualFold(a.Host, b.Host) }

// authorizer adds the token to each request for the hub itself. Set on the first request instead, it would follow
// redirects to the hub's subdomains and other ports.
type authorizer struct {
	*http.Transport
	hub   *url.URL
	token string
}

func (a authorizer) RoundTrip(request *http.Request) (*http.Response, error) {
	if a.token != "" && sameOrigin(request.URL, a.hub) {
		request = request.Clone(request.Context())
		request.Header.Set("Authorization", "Bearer "+a.token)
	}
	return a.Transport.RoundTrip(request)
}

func newHTTPClient(hub *url.URL, token string) *http.Client {
	transport := &http.Transport{Proxy: http.ProxyFromEnvironment, DisableCompression: true}
	return &http.Client{
		Transport: authorizer{transport, hub, token},
		CheckRedirect: func(next *http.Request, earlier []*http.Request) error {
			switch {
			case len(earlier) >= maxRedirects:
				return errors.New("too many redirects")
			case next.Method == http.MethodHead && next.Response.Header.Get("X-Linked-Size") != "":
				// The hub describes a large file in the redirect to its storage.
				return http.ErrUseLastResponse
			case hub.Scheme == "https" && next.URL.Scheme != "https":
				return errors.New("a redirect leaves HTTPS")
			}
			return nil
		},
	}
}

// A statusError is a refusal by the server.
type statusError struct {
	status     int
	code       string // X-Error-Code
	retryAfter time.Duration
}

func (e *statusError) Error() string {
	cause := "the hub answered"
	switch {
	case e.code == "GatedRepo":
		cause = "the model is gated: accept its terms on the hub, and set HF_TOKEN"
	case e.code == "RevisionNotFound":
		cause = "the model has no such revision"
	case e.code == "EntryNotFound":
		cause = "the model has no such file"
	case e.status == http.StatusUnauthorized || e.status == http.StatusForbidden || e.status == http.StatusNotFound:
		cause = "there is no such folder, and the hub has no such model or wants a valid HF_TOKEN for it"
	}
	return fmt.Sprintf("%s (%d %s)", cause, e.status, http.StatusText(e.status))
}

func isMissing(err error) bool {
	status, ok := errors.AsType[*statusError](err)
	return ok && status.status == http.StatusNotFound && (status.code == "" || status.code == "EntryNotFound")
}

// A passingError is a failure that another attempt may not meet.
type passingError struct{ error }

func (e passingError) Unwrap() error { return e.error }

// send asks for a file, from the byte at offset on.
func (f *fetcher) send(ctx context.Context, method, revision, name string, offset int64) (*http.Response, error) {
	parts := []string{strings.TrimRight(f.endpoint.String(), "/"), f.id, "resolve", url.PathEscape(revision)}
	for part := range strings.SplitSeq(name, "/") {
		parts = append(parts, url.PathEscape(part))
	}
	request, err := http.NewRequestWithContext(ctx, method, strings.Join(parts, "/"), nil)
	if err != nil {
		return nil, err
	}
	request.Header.Set("User-Agent", "sherd")
	request.Header.Set("Accept-Encoding", "identity")
	if offset > 0 {
		request.Header.Set("Range", fmt.Sprintf("bytes=%d-", offset))
	}
	response, err := f.http.Do(request)
	if err != nil {
		if wrapped, ok := errors.AsType[*url.Error](err); ok {
			err = wrapped.Err // the URL may be a signed one
		}
		return nil, passingError{fmt.Errorf("cannot reach %s: %w", f.endpoint.Host, cmp.Or(context.Cause(ctx), err))}
	}
	if response.StatusCode < http.StatusBadRequest {
		return response, nil
	}
	response.Body.Close()
	seconds, _ := strconv.ParseUint(response.Header.Get("Retry-After"), 10, 16)
	status := &statusError{response.StatusCode, response.Header.Get("X-Error-Code"), time.Duration(seconds) * time.Second}
	if status.status >= 500 || status.status == http.StatusTooManyRequests || status.status == http.StatusRequestTimeout {
		return nil, passingError{status}
	}
	return nil, status
}

// retry runs attempt until it succeeds or fails for good. An attempt that made headway starts the count again.
func (f *fetcher) retry(ctx context.Context, name string, attempt func() (headway bool, err error)) error {
	for failures := 0; ; failures++ {
		headway, err := attempt()
		if headway {
			failures = 0
		}
		if _, passing := errors.AsType[passingError](err); !passing || f.haveFallback || failures+1 >= maxAttempts || ctx.Err() != nil {
			return err
		}
		delay := f.client.RetryDelay << failures
		if status, ok := errors.AsType[*statusError](err); ok {
			delay = min(max(delay, status.retryAfter), maxRetryDelay)
		}
		f.warn("%s: %v; trying again in %v", name, err, delay)
		select {
		case <-time.After(delay):
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

// A remoteFile is what the hub says of a file. Its commit and etag are safe as file names.
type remoteFile struct {
	name, commit, etag string
	size               int64
}

func (f *fetcher) describe(ctx context.Context, revision, name string) (remoteFile, error) {
	file := remoteFile{name: name}
	err := f.retry(ctx, name, func() (bool, error) {
		ctx, cancel := context.WithTimeoutCause(ctx, f.client.MetadataTimeout, fmt.Errorf("no answer in %v", f.client.MetadataTimeout))
		defer cancel()
		response, err := f.send(ctx, http.MethodHead, revision, name, 0)
		if err != nil {
			return false, err
		}
		defer response.Body.Close()
		return false, file.readHeaders(response)
	})
	if err != nil {
		return file, fmt.Errorf("%s: %w", name, err)
	}
	return file, nil
}

func (file *remoteFile) readHeaders(response *http.Response) (err error) {
	// The hub's own headers may be on any of the redirects that led here.
	hubHeader := func(name string) (value string) {
		for hop := response; hop != nil && value == ""; hop = hop.Request.Response {
			value = hop.Header.Get(name)
		}
		return value
	}
	file.commit = hubHeader("X-Repo-Commit")
	file.etag = strings.Trim(strings.TrimPrefix(cmp.Or(hubHeader("X-Linked-Etag"), response.Header.Get("Etag")), "W/"), `"`)
	file.size, err = strconv.ParseInt(cmp.Or(hubHeader("X-Linked-Size"), response.Header.Get("Content-Length")), 10, 64)
	switch {
	case !isCommit(file.commit):
		return fmt.Errorf("the server gave the commit %.50q; is HF_ENDPOINT a model hub?", file.commit)
	case !plainName(file.etag) || !filepath.IsLocal(file.etag):
		return fmt.Errorf("the server gave the unusable ETag %.80q", file.etag)
	case err != nil || file.size < 0:
		return errors.New("the server gave no size")
	}
	return nil
}
