-- KEYS: the latest version given out, then the key of each write.
-- ARGV, three for each write: what it expects ("any", "absent" or a version), its expiry in
-- Unix milliseconds (empty for none) and its entity (empty to delete).
-- Returns a version and a time for each write, or the number of the write whose expectation failed.
local clock = redis.call('TIME')
local now = clock[1] * 1000000 + clock[2]

-- A commit takes more than a microsecond, so the clock alone keeps versions rising when every key
-- is lost. The stored versions keep them rising when the clock steps back.
local version = math.max(now, (tonumber(redis.call('GET', KEYS[1])) or 0) + 1)

-- Redis undoes nothing, so whatever can fail comes before the first write.
local stored, puts = {}, false
for i = 1, #KEYS - 1 do
  local expected = ARGV[3 * i - 2]
  stored[i] = redis.call('HMGET', KEYS[i + 1], 'version', 'updated')
  if expected ~= 'any' and expected ~= (stored[i][1] or 'absent') then
    return i
  end
  version = math.max(version, (tonumber(stored[i][1]) or 0) + 1)
  puts = puts or ARGV[3 * i] ~= ''
end
version, now = string.format('%.0f', version), string.format('%.0f', now)

-- A full server refuses only a script's first write, and still lets a commit of deletes through.
if puts then
  redis.call('SET', KEYS[1], version)
end

local results = {}
for i = 1, #KEYS - 1 do
  local key, expiry, entity = KEYS[i + 1], ARGV[3 * i - 1], ARGV[3 * i]
  results[i] = { version, now }
  if entity == '' then
    redis.call('DEL', key)
  elseif redis.call('HSTRLEN', key, 'entity') == #entity and redis.call('HGET', key, 'entity') == entity then
    results[i] = stored[i]
  else
    redis.call('HSET', key, 'version', version, 'updated', now, 'entity', entity)
    if expiry == '' then
      redis.call('PERSIST', key)
    else
      redis.call('PEXPIREAT', key, expiry)
    end
  end
end
return results
