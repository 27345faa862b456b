package bucket

import (
	"bytes"
	"crypto/rand"
	"encoding/base64"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"io/fs"
	"net/http"
	"net/url"
	"strings"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	awsmiddleware "github.com/aws/aws-sdk-go-v2/aws/middleware"
	"github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/aws/aws-sdk-go-v2/service/s3/types"
)

// Keys here are relative to the prefix.

const writerMetadata = "gpufs-writer"

func randomWord() string { return strings.ToLower(rand.Text()) }

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// object is what the service says of one. A listing leaves out the writer and the age.
type object struct {
	size         int64
	etag, writer string
	// age is by the service's own clock.
	age time.Duration
}

// condition is the ETag that an object must have for a put.
type condition string

const (
	always   condition = ""
	ifAbsent condition = "*"
)

// putOnce takes a condition that fails for an answer, even if an earlier try of this very put was the cause.
func (c *client) putOnce(key string, body *io.SectionReader, when condition) (o object, err error) {
	sum := crc32.New(castagnoli)
	if _, err := io.Copy(sum, io.NewSectionReader(body, 0, body.Size())); err != nil {
		return o, err
	}
	err = c.do("writing "+key, func() error {
		in := &s3.PutObjectInput{
			Bucket: &c.Bucket, Key: new(c.Prefix + key), Metadata: map[string]string{writerMetadata: c.token},
			Body: io.NewSectionReader(body, 0, body.Size()), ContentLength: new(body.Size()),
			ChecksumCRC32C: new(base64.StdEncoding.EncodeToString(binary.BigEndian.AppendUint32(nil, sum.Sum32()))),
		}
		if when == ifAbsent {
			in.IfNoneMatch = new(string(when))
		} else if when != always {
			in.IfMatch = new(string(when))
		}
		out, err := c.s3.PutObject(c.ctx, in)
		if err == nil {
			o = object{size: body.Size(), etag: aws.ToString(out.ETag)}
		}
		return err
	})
	if errors.Is(err, fs.ErrNotExist) && when != always && when != ifAbsent {
		return o, errCondition
	} else if err != nil && !errors.Is(err, errCondition) {
		c.uncertain.Store(true)
	}
	return o, err
}

// put returns errCondition only if the object is another writer's.
func (c *client) put(key string, body *io.SectionReader, when condition) (object, error) {
	o, err := c.putOnce(key, body, when)
	if !errors.Is(err, errCondition) {
		return o, err
	}
	if o, err = c.head(key); errors.Is(err, fs.ErrNotExist) || err == nil && o.writer != c.token {
		return o, errCondition
	}
	return o, err
}

func bodyOf(data []byte) *io.SectionReader {
	return io.NewSectionReader(bytes.NewReader(data), 0, int64(len(data)))
}

// orMissing looks into a refusal. AWS denies a missing key to those who may list only a prefix of the bucket.
func (c *client) orMissing(key string, err error) error {
	if refusalIn(err).status != http.StatusForbidden {
		return err
	}
	page, listErr := c.s3.ListObjectsV2(c.ctx, &s3.ListObjectsV2Input{Bucket: &c.Bucket, Prefix: new(c.Prefix + key), MaxKeys: new(int32(1))})
	if listErr != nil {
		return listErr
	} else if len(page.Contents) == 0 && !aws.ToBool(page.IsTruncated) {
		return new(types.NoSuchKey)
	}
	return err
}

func (c *client) head(key string) (o object, err error) {
	err = c.do("looking for "+key, func() error {
		out, err := c.s3.HeadObject(c.ctx, &s3.HeadObjectInput{Bucket: &c.Bucket, Key: new(c.Prefix + key)})
		if err == nil {
			o = object{size: aws.ToInt64(out.ContentLength), etag: aws.ToString(out.ETag), writer: out.Metadata[writerMetadata]}
		}
		return c.orMissing(key, err)
	})
	return o, err
}

// get is for the small objects that describe a store.
func (c *client) get(key string) (data []byte, o object, err error) {
	const longest = 256 << 20
	err = c.do("reading "+key, func() error {
		out, err := c.s3.GetObject(c.ctx, &s3.GetObjectInput{Bucket: &c.Bucket, Key: new(c.Prefix + key)})
		if err != nil {
			return c.orMissing(key, err)
		}
		o = object{etag: aws.ToString(out.ETag)}
		if now, ok := awsmiddleware.GetServerTime(out.ResultMetadata); ok && out.LastModified != nil {
			o.age = now.Sub(*out.LastModified)
		}
		data, err = io.ReadAll(io.LimitReader(out.Body, longest))
		return errors.Join(err, out.Body.Close())
	})
	return data, o, err
}

// getRange passes on the bytes from one offset up to another, in pieces of a size. A download that is cut off goes on
// where it was.
func (c *client) getRange(key string, from, to, size int64, each func(piece []byte)) (err error) {
	for from < to && err == nil {
		err = c.do("reading "+key, func() error {
			wanted := fmt.Sprintf("%d-%d", from, to-1)
			out, err := c.s3.GetObject(c.ctx, &s3.GetObjectInput{Bucket: &c.Bucket, Key: new(c.Prefix + key), Range: new("bytes=" + wanted)})
			if err != nil {
				return c.orMissing(key, err)
			}
			defer func() { _ = out.Body.Close() }() // all that was wanted has been checked for its length
			if from > 0 && !strings.HasPrefix(aws.ToString(out.ContentRange), "bytes "+wanted+"/") {
				return errors.New("it sends another range than was asked for")
			}
			for start := from; from < to; from += size {
				piece := make([]byte, min(size, to-from))
				if _, err := io.ReadFull(out.Body, piece); err != nil && from == start {
					return err
				} else if err != nil {
					return nil
				}
				each(piece)
			}
			return nil
		})
	}
	return err
}

// list passes on the keys in a folder that come after one, in order, until each returns false.
func (c *client) list(folder, after string, each func(key string, o object) bool) error {
	in := &s3.ListObjectsV2Input{Bucket: &c.Bucket, Prefix: new(c.Prefix + folder)}
	if after != "" {
		in.StartAfter = new(c.Prefix + after)
	}
	for {
		var page *s3.ListObjectsV2Output
		err := c.do("listing the objects", func() (err error) {
			page, err = c.s3.ListObjectsV2(c.ctx, in)
			return err
		})
		if err != nil {
			return err
		}
		for _, o := range page.Contents {
			if !each(strings.TrimPrefix(aws.ToString(o.Key), c.Prefix), object{size: aws.ToInt64(o.Size), etag: aws.ToString(o.ETag)}) {
				return nil
			}
		}
		// A page can be short or empty, and still not be the last.
		if in.ContinuationToken = page.NextContinuationToken; !aws.ToBool(page.IsTruncated) {
			return nil
		} else if aws.ToString(in.ContinuationToken) == "" {
			return fmt.Errorf("a listing of %v is cut short; use a service that has ListObjectsV2", c.Location)
		}
	}
}

func (c *client) delete(key string) error {
	err := c.do("deleting "+key, func() error {
		_, err := c.s3.DeleteObject(c.ctx, &s3.DeleteObjectInput{Bucket: &c.Bucket, Key: new(c.Prefix + key)})
		return err
	})
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}

func (c *client) copy(from, to string) error {
	source := strings.ReplaceAll((&url.URL{Path: c.Bucket + "/" + c.Prefix + from}).EscapedPath(), "+", "%2B")
	return c.do("copying "+from, func() error {
		_, err := c.s3.CopyObject(c.ctx, &s3.CopyObjectInput{Bucket: &c.Bucket, Key: new(c.Prefix + to), CopySource: &source})
		return err
	})
}
