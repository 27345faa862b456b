package bucket

import (
	"errors"
	"regexp"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"
)

const (
	scheme       = "s3://"
	profileQuery = "?profile="
)

// Location is where a store is. It holds no secret.
type Location struct {
	Bucket string
	Prefix string // empty, or ending in a slash
	// Profile names one of the AWS configuration, in place of the usual one.
	Profile string
}

// IsURL reports whether a store's name is meant for a bucket, rightly written or not.
func IsURL(name string) bool { return strings.HasPrefix(strings.ToLower(name), "s3:/") }

var bucketName = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9._-]{1,254}$`)

// Parse takes s3://bucket/prefix?profile=name. Its errors repeat nothing of the URL, in which a user may have put a key.
func Parse(url string) (l Location, err error) {
	if !strings.HasPrefix(strings.ToLower(url), scheme) {
		return l, errors.New("a store in a bucket is written s3://bucket/prefix")
	}
	path, profile, hasProfile := strings.Cut(url[len(scheme):], profileQuery)
	name, prefix, _ := strings.Cut(path, "/")
	parts := strings.FieldsFunc(prefix, func(r rune) bool { return r == '/' })
	switch {
	case !bucketName.MatchString(name) || strings.Contains(path, "?") || strings.ContainsAny(profile, "&?"):
		return l, errors.New("write s3://bucket/prefix, or s3://bucket/prefix?profile=NAME; keys and the endpoint belong in the AWS configuration")
	case hasProfile && profile == "":
		return l, errors.New("the profile has no name; give one, or leave ?profile= out")
	case !utf8.ValidString(url) || strings.ContainsFunc(url, unicode.IsControl) || len(url) > 900 ||
		slices.Contains(parts, ".") || slices.Contains(parts, ".."):
		return l, errors.New("that prefix is not possible; use up to 600 bytes of text, without . or .. between its slashes")
	}
	l = Location{Bucket: name, Profile: profile}
	if len(parts) > 0 {
		l.Prefix = strings.Join(parts, "/") + "/"
	}
	return l, nil
}

func (l Location) String() string {
	url := strings.TrimSuffix(scheme+l.Bucket+"/"+l.Prefix, "/")
	if l.Profile != "" {
		url += profileQuery + l.Profile
	}
	return url
}
